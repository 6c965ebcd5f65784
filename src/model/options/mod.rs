//! The one set of options behind Rust, the command line and Python.

mod curve;
mod interface;
mod penalty;
mod rules;
mod settings;
mod values;

use std::path::PathBuf;

pub use curve::StartValue;
pub use penalty::{Folding, Strength};
#[cfg(feature = "cli")]
pub(crate) use rules::Outputs;
use serde::{Deserialize, Serialize};
pub(crate) use settings::{Moderation, Settings, Windowing};
pub use values::{Bytes, Span, StandardErrors, Step, Window};

use crate::{
    base::{error::Result, progress::Progress},
    data::{
        design::Matrix,
        input::{Data, DateOrder, Decimal},
    },
    numeric::{
        device::{
            Device,
            gpu::{AdapterChoice, Backend},
        },
        drivers::Solver,
        fits::Prior,
        inference::adjust::Adjust,
        spec::{Family, Link, Loss},
    },
    results::tables::Interval,
};

/// How to [`fit`](crate::fit) a table. The fields are the command line's options. Those that describe the model
/// and its tables are serialised, and stored with a saved model.
///
/// ```
/// let options = manyfit::Options { level: 0.9, ..manyfit::Options::by(["store", "sku"]) };
/// assert_eq!(options.by.len(), 2);
/// ```
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::Args), command(about = None, long_about = None, allow_negative_numbers = true))]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// Fit one model for each combination of these keys
    #[cfg_attr(feature = "cli", arg(long, value_name = "A,B", value_delimiter = ',', display_order = 0))]
    pub by: Vec<String>,
    /// Precision weights, as in R's lm: a column, or arithmetic such as sqrt(cap)
    #[cfg_attr(feature = "cli", arg(long, value_name = "COL"))]
    pub weights: Option<String>,

    /// The confidence level of the intervals
    #[cfg_attr(feature = "cli", arg(long, value_name = "P", default_value_t = Self::default().level, help_heading = "Errors"))]
    pub level: f64,
    /// The kind of standard error
    #[cfg_attr(feature = "cli", arg(long, value_name = "KIND", value_enum, default_value_t, help_heading = "Errors"))]
    pub se: StandardErrors,
    /// Cluster the errors by one column, or two-way by two; a^b clusters by the combination
    #[cfg_attr(feature = "cli", arg(long, value_name = "A[,B]", value_delimiter = ',', help_heading = "Errors"))]
    pub cluster: Vec<String>,
    /// Lags for Newey-West errors, within groups or over them in the average table
    #[cfg_attr(feature = "cli", arg(long, value_name = "L", help_heading = "Errors"))]
    pub lags: Option<usize>,

    /// Test this in each fit, such as 'a - b', '2*a + b = 1', 'a, b', 'arm[b] = arm[c]' or 'log(2) / k'; may be repeated
    #[cfg_attr(feature = "cli", arg(long, value_name = "H", allow_hyphen_values = true, help_heading = "Tests"))]
    #[allow(rustdoc::broken_intra_doc_links, reason = "the text is also the command's help, which has no escapes")]
    pub hypothesis: Vec<String>,
    /// Adjust each term's or hypothesis's p-values for their number, over all groups and targets
    #[cfg_attr(feature = "cli", arg(long, value_name = "METHOD", value_enum, help_heading = "Tests"))]
    pub adjust: Option<Adjust>,
    /// List only the tests with a p-value up to this; all still count for --adjust
    #[cfg_attr(feature = "cli", arg(long, value_name = "P", help_heading = "Tests"))]
    pub max_p: Option<f64>,
    /// Draw each fit's variance towards that of all fits, as limma does
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Tests"))]
    pub moderate: bool,
    /// Also draw each estimate towards those of the other groups, the more the noisier it is
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Tests"))]
    pub pool: bool,

    /// List exp of each estimate and of its interval: odds ratios or rate ratios
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Tests"))]
    pub exponentiate: bool,

    /// Give each fitted value a band
    #[cfg_attr(feature = "cli", arg(long, value_name = "KIND", value_enum, help_heading = "Predictions"))]
    pub interval: Option<Interval>,
    /// Give each row its leverage, standardised residual and Cook's distance
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Predictions"))]
    pub diagnostics: bool,
    /// List these input columns beside the fitted values
    #[cfg_attr(feature = "cli", arg(long, value_name = "A,B", value_delimiter = ',', help_heading = "Predictions"))]
    pub keep: Vec<String>,

    /// The time order inside each group, for windows, lag(), folds, and Newey-West or AR(1) errors
    #[cfg_attr(feature = "cli", arg(long, value_name = "COL", help_heading = "Time and windows"))]
    pub order: Option<String>,
    /// A fit ending at each row: over 60 rows, over a time such as 90d or 36mo, or expanding
    #[cfg_attr(feature = "cli", arg(long, value_name = "W", help_heading = "Time and windows"))]
    #[serde(skip_serializing)]
    pub window: Option<Window>,
    /// Fit only the window at each group's last row of every 1w, 1mo, 1q or 1y, or of every so many rows
    #[cfg_attr(feature = "cli", arg(long, value_name = "S", help_heading = "Time and windows"))]
    #[serde(skip_serializing)]
    pub step: Option<Step>,
    /// lag() looks among the rows with the same value in this column, whatever their group
    #[cfg_attr(feature = "cli", arg(long, value_name = "COL", help_heading = "Time and windows"))]
    pub panel: Option<String>,
    /// The fewest usable rows for a window's fit; by default a window needs all its rows, or its whole span of time
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", help_heading = "Time and windows"))]
    pub min_rows: Option<usize>,
    /// Halve a row's weight for each so many rows, or so much time, of its age in the window
    #[cfg_attr(feature = "cli", arg(long, value_name = "H", help_heading = "Time and windows"))]
    #[serde(skip_serializing)]
    pub half_life: Option<Span>,

    /// A generalised linear model, for yes or no, counts or amounts
    #[cfg_attr(feature = "cli", arg(long, value_name = "F", value_enum, help_heading = "Families"))]
    pub family: Option<Family>,
    /// What turns the mean into the linear predictor
    #[cfg_attr(feature = "cli", arg(long, value_name = "L", value_enum, help_heading = "Families"))]
    pub link: Option<Link>,
    /// Firth's logit, whose estimates are finite even under separation
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Families"))]
    pub firth: bool,

    /// The targets are sequencing counts: filter, normalise, weight and moderate them as edgeR and limma do
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Families"))]
    pub voom: bool,

    /// Fit a mixed model, such as 'y ~ x + (1 + x | subject)', by maximum likelihood and not by REML
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Mixed models"))]
    pub ml: bool,

    /// Fit a curve: the right side is arithmetic in these parameters and the columns, as in 'y ~ a * exp(-k * t)'
    #[cfg_attr(feature = "cli", arg(long, value_name = "A,K", value_delimiter = ',', help_heading = "Curves"))]
    pub parameters: Vec<String>,
    /// Where to begin: a number, or a column that is constant in each group; parameters without one are searched
    #[cfg_attr(feature = "cli", arg(long, value_name = "K=V", value_delimiter = ',', value_parser = curve::assignment::<StartValue>, help_heading = "Curves"))]
    pub start: Vec<(String, StartValue)>,
    /// The least value of a parameter, or of a linear model's term, such as k=0
    #[cfg_attr(feature = "cli", arg(long, value_name = "K=V", value_delimiter = ',', value_parser = curve::assignment::<f64>, help_heading = "Curves"))]
    #[serde(serialize_with = "curve::finite_bounds")]
    pub lower: Vec<(String, f64)>,
    /// The greatest value of a parameter or a term
    #[cfg_attr(feature = "cli", arg(long, value_name = "K=V", value_delimiter = ',', value_parser = curve::assignment::<f64>, help_heading = "Curves"))]
    #[serde(serialize_with = "curve::finite_bounds")]
    pub upper: Vec<(String, f64)>,

    /// An M-estimate, which gives less weight to large residuals
    #[cfg_attr(feature = "cli", arg(long, value_name = "L", value_enum, help_heading = "Outliers"))]
    pub loss: Option<Loss>,
    /// Fit this quantile of the target in place of its mean; 0.5 is the median
    #[cfg_attr(feature = "cli", arg(long, value_name = "Q", help_heading = "Outliers"))]
    pub quantile: Option<f64>,

    /// Ridge regression with scikit-learn's alpha; from a list such as 0.1,1,10, or with cv, each fit chooses its own
    #[cfg_attr(feature = "cli", arg(long, value_name = "A", help_heading = "Penalties"))]
    pub ridge: Option<Strength>,
    /// The lasso with scikit-learn's alpha, a list of them, or cv
    #[cfg_attr(feature = "cli", arg(long, value_name = "A", help_heading = "Penalties"))]
    pub lasso: Option<Strength>,
    /// The elastic net with scikit-learn's alpha, a list of them, or cv
    #[cfg_attr(feature = "cli", arg(long, value_name = "A", help_heading = "Penalties"))]
    pub elastic_net: Option<Strength>,
    /// The lasso's share of the elastic net; by default 0.5
    #[cfg_attr(feature = "cli", arg(long, value_name = "R", help_heading = "Penalties"))]
    pub l1_ratio: Option<f64>,
    /// The folds that choose a penalty: a column, or their number; by default each row for a ridge, and otherwise 10
    #[cfg_attr(feature = "cli", arg(long, value_name = "K|COL", help_heading = "Penalties"))]
    pub folds: Option<Folding>,
    /// Keep every coefficient but the intercept at or above zero
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Penalties"))]
    pub non_negative: bool,
    /// Penalise terms scaled to unit variance, and report in their own units
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Penalties"))]
    pub standardize: bool,

    /// Freedman-Lane permutation tests with this many shuffles
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", help_heading = "Permutation tests"))]
    pub permutations: Option<usize>,
    /// Test only this term, and not all but the intercept; may be repeated
    #[cfg_attr(feature = "cli", arg(long, value_name = "TERM", help_heading = "Permutation tests"))]
    pub test: Vec<String>,
    /// Picks the shuffles, or the deal of rows into folds; by default 0
    #[cfg_attr(feature = "cli", arg(long, value_name = "S", help_heading = "Permutation tests"))]
    pub seed: Option<u64>,

    /// Variables that are stored as rows, with a column for each row of the data; may be repeated
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME=FILE", help_heading = "Input"))]
    #[serde(skip_serializing)]
    pub matrix: Vec<Matrix>,
    /// The data's column that names the columns of a matrix; by default the first whose values the matrix has
    #[cfg_attr(feature = "cli", arg(long, value_name = "COL", help_heading = "Input"))]
    pub id: Option<String>,
    /// The matrix's column that names its variables; by default the first, unless that counts the rows or repeats
    #[cfg_attr(feature = "cli", arg(long, value_name = "COL", help_heading = "Input"))]
    #[serde(skip_serializing)]
    pub names: Option<String>,
    /// One more mark for a missing value, such as -9; may be repeated
    #[cfg_attr(feature = "cli", arg(long, value_name = "MARK", allow_hyphen_values = true, help_heading = "Input"))]
    pub na: Vec<String>,
    /// The decimal mark, where a text file leaves it open
    #[cfg_attr(feature = "cli", arg(long, value_name = "MARK", value_enum, help_heading = "Input"))]
    pub decimal: Option<Decimal>,
    /// What comes first in 03/04/2024, where a text file leaves it open
    #[cfg_attr(feature = "cli", arg(long, value_name = "ORDER", value_enum, help_heading = "Input"))]
    pub dates: Option<DateOrder>,
    /// A text file's encoding if it is not UTF-8, such as windows-1252
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME", help_heading = "Input"))]
    pub encoding: Option<String>,

    /// Where to compute
    #[cfg_attr(feature = "cli", arg(long, value_name = "D", value_enum, default_value_t, help_heading = "Machine"))]
    #[serde(skip_serializing)]
    pub device: Device,
    /// Use only a GPU whose name contains this
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME", help_heading = "Machine"))]
    #[serde(skip_serializing)]
    pub adapter: Option<String>,
    /// Use only a GPU on this backend
    #[cfg_attr(feature = "cli", arg(long, value_name = "B", value_enum, help_heading = "Machine"))]
    #[serde(skip_serializing)]
    pub backend: Option<Backend>,
    /// Compare every fit with the reference, and report the worst difference
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Machine"))]
    #[serde(skip_serializing)]
    pub check: bool,
    /// Work within this, such as 256MB, with temporary files for the rest; by default half of what is free
    #[cfg_attr(feature = "cli", arg(long, value_name = "SIZE", help_heading = "Machine"))]
    #[serde(skip_serializing)]
    pub memory: Option<Bytes>,

    // The next fields are for the Python package and the command. They are hidden, and not behind the feature
    // `internals`, because `..Options::default()` compiles only where every field is public.
    /// The table is one part of a larger one, so a level that `ref` or a test names may be absent from it.
    #[doc(hidden)]
    #[cfg_attr(feature = "cli", arg(skip))]
    #[serde(skip_serializing)]
    pub partial: bool,
    /// The prior of moderated errors, where it was found from more fits than this table has.
    #[doc(hidden)]
    #[cfg_attr(feature = "cli", arg(skip))]
    pub prior: Option<Prior>,
    /// The levels of each target that is a category, where they were found from other rows than this table's.
    #[doc(hidden)]
    #[cfg_attr(feature = "cli", arg(skip))]
    pub outcomes: std::collections::BTreeMap<String, Vec<String>>,
    /// What the numbers of `order` spell, where that was found from more rows than this table's.
    #[doc(hidden)]
    #[cfg_attr(feature = "cli", arg(skip))]
    #[serde(skip_serializing)]
    pub digits: Option<crate::data::labels::Digits>,
    /// The first level of each column that is a category, where it was found from more rows than this table has.
    #[doc(hidden)]
    #[cfg_attr(feature = "cli", arg(skip))]
    #[serde(skip_serializing)]
    pub first_levels: std::collections::BTreeMap<String, String>,
    /// The fits' covariances will be wanted, and keeping them saves fitting again.
    #[doc(hidden)]
    #[cfg_attr(feature = "cli", arg(skip))]
    #[serde(skip_serializing)]
    pub covariances: bool,
    /// The caller may write to the batches' memory while the model lives, as NumPy allows.
    #[doc(hidden)]
    #[cfg_attr(feature = "cli", arg(skip))]
    #[serde(skip)]
    pub guarded: bool,
    /// Messages name the command line's flags, and not these fields.
    #[doc(hidden)]
    #[cfg_attr(feature = "cli", arg(skip = true))]
    #[serde(skip)]
    pub flags: bool,
    /// Reports how far the work has come, and can stop it.
    #[cfg_attr(feature = "cli", arg(skip))]
    #[serde(skip)]
    pub progress: Progress,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            by: Vec::new(),
            weights: None,
            matrix: Vec::new(),
            id: None,
            names: None,
            na: Vec::new(),
            family: None,
            link: None,
            firth: false,
            voom: false,
            ml: false,
            parameters: Vec::new(),
            start: Vec::new(),
            lower: Vec::new(),
            upper: Vec::new(),
            loss: None,
            quantile: None,
            level: 0.95,
            se: StandardErrors::Classical,
            cluster: Vec::new(),
            lags: None,
            hypothesis: Vec::new(),
            adjust: None,
            max_p: None,
            moderate: false,
            pool: false,
            exponentiate: false,
            interval: None,
            diagnostics: false,
            keep: Vec::new(),
            order: None,
            window: None,
            step: None,
            panel: None,
            min_rows: None,
            half_life: None,
            ridge: None,
            lasso: None,
            elastic_net: None,
            l1_ratio: None,
            folds: None,
            non_negative: false,
            standardize: false,
            permutations: None,
            test: Vec::new(),
            seed: None,
            decimal: None,
            dates: None,
            encoding: None,
            device: Device::Auto,
            adapter: None,
            backend: None,
            check: false,
            memory: None,
            partial: false,
            prior: None,
            outcomes: Default::default(),
            first_levels: Default::default(),
            digits: None,
            covariances: false,
            guarded: false,
            flags: false,
            progress: Progress::default(),
        }
    }
}

impl Options {
    /// The defaults, with one model for each combination of `keys`.
    pub fn by(keys: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { by: keys.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// These, with those of `other` that change no fit.
    pub(crate) fn reported_as(&self, other: &Self) -> Self {
        let Self {
            level,
            hypothesis,
            adjust,
            max_p,
            pool,
            exponentiate,
            interval,
            diagnostics,
            keep,
            decimal,
            dates,
            encoding,
            ..
        } = other.clone();
        Self {
            level,
            hypothesis,
            adjust,
            max_p,
            pool,
            exponentiate,
            interval,
            diagnostics,
            keep,
            decimal,
            dates,
            encoding,
            na: self.na.iter().chain(other.na.iter().filter(|mark| !self.na.contains(mark))).cloned().collect(),
            ..self.clone()
        }
    }

    /// The files that a fit of `data` would read, and the folders and globs that it finds them by.
    pub(crate) fn files(&self, data: &Data) -> Result<Vec<PathBuf>> {
        let all = self.matrix.iter().map(Matrix::paths).chain([data.paths()]);
        Ok(all.collect::<Result<Vec<_>>>()?.concat())
    }

    /// A solver for the device that these options name.
    pub fn solver(&self) -> Solver {
        Solver::with_adapter(self.device, AdapterChoice { name: self.adapter.clone(), backend: self.backend })
    }
}
