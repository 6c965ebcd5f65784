//! Which options go together. One that would do nothing is refused, never ignored.
//!
//! What goes with an estimator is not listed here: each option names the [`Feature`] that it needs, and the estimator
//! declares those that it supports.

use super::{Options, Span, StandardErrors, Step, Window};
use crate::{
    base::{
        error::{Result, refuse},
        message::{
            Mention::{self, Words},
            Message, Spell, choice, message, opt,
        },
    },
    data::formula::Parsed,
    numeric::{
        device::Device,
        fits::Feature,
        spec::{Family, Folds, Spec},
    },
    results::tables::{Interval, Table},
};

/// The most shuffles in a permutation test.
pub const MAX_PERMUTATIONS: usize = 1_000_000_000;

/// Less than this does not hold the buffers for reading a file.
const MIN_MEMORY: usize = 1_000_000;

const SAVE_WITHOUT_WINDOW: &str = "no one fit of a group would predict for new data; fit the latest rows alone";

pub(super) const CURVE: Mention = Words("a curve");

pub(super) const MIXED: Mention = Words("a mixed model");

const RANDOM_TERM: Mention = Words("a random term in the formula, as in y ~ x + (1 | subject)");

const EACH: Mention = Words("each(...)");

/// An option, and whether it is in use.
type Flag = (Mention, bool);

fn first(flags: &[Flag]) -> Option<Mention> {
    flags.iter().find(|(_, set)| *set).map(|(name, _)| *name)
}

/// Refuses any of `these` with any of `those`.
fn apart(these: &[Flag], those: &[Flag], why: impl Spell) -> Result<()> {
    match (first(these), first(those)) {
        (Some(this), Some(that)) => refuse!("{} does not combine with {}: {}", this, that, why),
        _ => Ok(()),
    }
}

/// Refuses any of `these` without one of `those`.
fn needs(these: &[Flag], those: &[Flag]) -> Result<()> {
    match (first(these), first(those)) {
        (Some(this), None) => {
            let names = those.iter().map(|&(name, _)| message!("{}", name));
            let list = names.reduce(|list, name| message!("{} or {}", list, name)).unwrap_or_default();
            refuse!("{} needs {}", this, list)
        }
        _ => Ok(()),
    }
}

fn for_whole_groups() -> Message {
    message!("it needs one fit for each group; make each period a group with {}", opt("by"))
}

/// The features that the parts of a formula after `|` need.
pub(super) fn features_of_bars(effects: bool, instruments: bool) -> impl Iterator<Item = (Feature, Mention)> {
    let effects = effects.then_some((Feature::Effects, Words("absorbing effects")));
    effects.into_iter().chain(instruments.then_some((Feature::Instruments, Words("instrumenting"))))
}

/// What one run of the command is to make.
#[cfg(feature = "cli")]
#[derive(Clone, Copy)]
pub(crate) struct Outputs {
    pub table: Table,
    /// Whether the table is of new data.
    pub predict: bool,
    pub save: bool,
}

impl Options {
    /// Refuses values that are out of range, and options that make no sense together.
    pub fn validate(&self) -> Result<()> {
        self.spelled(self.check_rules())
    }

    pub(super) fn check_rules(&self) -> Result<()> {
        self.validate_values()?;
        let newey_west = (choice("se", "newey-west"), self.se == StandardErrors::NeweyWest);
        let (se, cluster) =
            ((opt("se"), self.se != StandardErrors::Classical), (opt("cluster"), !self.cluster.is_empty()));
        let (order, window) = ((opt("order"), self.order.is_some()), (opt("window"), self.window.is_some()));
        let constraints = self.constraints();
        let (penalties, elastic_net) = (&constraints[..3], constraints[2]);
        let permutations = (opt("permutations"), self.permutations.is_some());

        let (family, firth) = ((opt("family"), self.family.is_some()), (opt("firth"), self.firth));
        let (loss, quantile) = ((opt("loss"), self.loss.is_some()), (opt("quantile"), self.quantile.is_some()));

        apart(&penalties[..1], &penalties[1..], "choose one penalty")?;
        apart(&penalties[1..2], &penalties[2..], "choose one penalty")?;
        apart(&[loss], &[quantile, family], "choose one kind of model")?;
        apart(&[quantile], &[family], "choose one kind of model")?;
        apart(&[loss, quantile], &constraints, "penalise or bound least squares or a family instead")?;
        needs(&[(opt("link"), self.link.is_some())], &[family])?;
        needs(&[firth], &[(choice("family", "binomial"), self.family == Some(Family::Binomial))])?;
        apart(&[firth], &constraints, "it is a penalty of its own, so choose one")?;
        let voom = (opt("voom"), self.voom);
        apart(
            &[voom],
            &[family, loss, quantile],
            "it fits weighted least squares to log counts, so choose one kind of model",
        )?;
        apart(&[voom], &constraints, "its tests need a fit without a penalty or bound")?;
        apart(
            &[voom],
            &[(opt("exponentiate"), self.exponentiate)],
            message!("its estimates are in log2; for a fold change, give a {} such as '2^arm[b]'", opt("hypothesis")),
        )?;
        let hc2 = (choice("se", "hc2"), self.se == StandardErrors::Hc2);
        apart(
            &[(se.0, se.1 && !hc2.1)],
            &[cluster],
            message!("clustered errors are a kind of their own; leave it out, or for CR2 give {}", hc2.0),
        )?;
        apart(&[hc2], &[(Words("clusters in two ways"), self.cluster.len() > 1)], "CR2 is for one way; choose one")?;
        self.require(false, [])?;

        apart(
            &[permutations],
            &[se, cluster, window, (opt("weights"), self.weights.is_some())],
            "the rows must be exchangeable; use the fit's own tests",
        )?;
        let (moderate, pool) = ((opt("moderate"), self.moderate), (opt("pool"), self.pool));
        apart(
            &[moderate],
            &[se, cluster, permutations],
            "it draws together the variances behind classical errors; choose one kind of test",
        )?;
        apart(&[moderate, pool, (opt("diagnostics"), self.diagnostics)], &[window], for_whole_groups())?;
        apart(
            &[pool],
            &[(opt("lags"), self.lags.is_some() && !newey_west.1)],
            "pooling takes the groups as independent; for groups in time, use the average table without it",
        )?;
        needs(&[pool], &[(opt("by"), !self.by.is_empty())])?;
        let gpu_choice = [(opt("adapter"), self.adapter.is_some()), (opt("backend"), self.backend.is_some())];
        let no_gpu = [
            (choice("device", "cpu"), self.device == Device::Cpu),
            (choice("device", "reference"), self.device == Device::Reference),
        ];
        apart(&gpu_choice, &no_gpu, "that uses no GPU")?;
        apart(
            &[(opt("check"), self.check)],
            &no_gpu[1..],
            "it would compare the reference with itself; check another device",
        )?;

        needs(&[newey_west, (choice("se", "ar1"), self.se == StandardErrors::Ar1), window], &[order])?;
        needs(&[(opt("min_rows"), self.min_rows.is_some()), (opt("half_life"), self.half_life.is_some())], &[window])?;
        needs(&[(opt("step"), self.step.is_some())], &[window])?;
        needs(&[(opt("panel"), self.panel.is_some())], &[order])?;
        // Over the groups, lags serve the table `average`.
        if self.lags.is_some() && !newey_west.1 && (self.by.is_empty() || window.1) {
            refuse!(
                "{} needs {} or {}, without a window, for the average",
                opt("lags"),
                choice("se", "newey-west"),
                opt("by")
            );
        }
        needs(&[(opt("l1_ratio"), self.l1_ratio.is_some())], &[elastic_net])?;
        needs(&[(opt("standardize"), self.standardize)], penalties)?;
        let folds = self.cross_validation();
        let choosing = (Words("a penalty with a list of strengths or `cv`"), folds.is_some());
        needs(&[(opt("folds"), self.folds.is_some())], &[choosing])?;
        let dealt = (Words("folds that are dealt at random"), matches!(folds, Some(Folds::Dealt { .. })));
        needs(&[(opt("seed"), self.seed.is_some())], &[permutations, dealt])?;
        needs(&[(opt("test"), !self.test.is_empty())], &[permutations])
    }

    /// The three penalties, and the bound.
    fn constraints(&self) -> [Flag; 4] {
        let [ridge, lasso, elastic_net] = [&self.ridge, &self.lasso, &self.elastic_net].map(Option::is_some);
        [
            (opt("ridge"), ridge),
            (opt("lasso"), lasso),
            (opt("elastic_net"), elastic_net),
            (opt("non_negative"), self.non_negative),
        ]
    }

    /// The option that says most about the estimator.
    pub(super) fn estimator(&self) -> Mention {
        let kinds = [
            (opt("firth"), self.firth),
            (opt("loss"), self.loss.is_some()),
            (opt("quantile"), self.quantile.is_some()),
            (opt("family"), self.family.is_some()),
            (opt("voom"), self.voom),
        ];
        if self.cross_validation().is_some() {
            return Words("choosing a penalty");
        }
        first(&self.constraints())
            .or(first(&kinds))
            .or(self.bounding_option().map(opt))
            .unwrap_or(Words("least squares"))
    }

    /// The features that these options need, each with the option that needs it.
    pub(super) fn features(&self) -> Vec<(Feature, Mention)> {
        let errors = match self.se {
            StandardErrors::Classical => opt("cluster"),
            StandardErrors::Hc0 => choice("se", "hc0"),
            StandardErrors::Hc1 => choice("se", "hc1"),
            StandardErrors::Hc2 if self.errors().is_clustered() => Words("CR2"),
            StandardErrors::Hc2 => choice("se", "hc2"),
            StandardErrors::Ar1 => choice("se", "ar1"),
            StandardErrors::Hc3 => choice("se", "hc3"),
            StandardErrors::NeweyWest => choice("se", "newey-west"),
        };
        let ([hypothesis, adjust, max_p], [interval, diagnostics, _]) = (self.of_tests(), self.of_rows());
        let prediction = (choice("interval", "prediction"), self.interval == Some(Interval::Prediction));
        let flags = [
            (Feature::Windows, (opt("window"), self.window.is_some())),
            (Feature::Permutations, (opt("permutations"), self.permutations.is_some())),
            (Feature::Moderation, (opt("moderate"), self.moderate)),
            (Feature::Tests, hypothesis),
            (Feature::Tests, adjust),
            (Feature::Tests, max_p),
            (Feature::Tests, (opt("pool"), self.pool)),
            (Feature::Bands, interval),
            (Feature::PredictionIntervals, prediction),
            (Feature::Diagnostics, diagnostics),
        ];
        let others = flags.into_iter().filter_map(|(feature, (name, is_set))| is_set.then_some((feature, name)));
        self.errors().feature().map(|feature| (feature, errors)).into_iter().chain(others).collect()
    }

    /// Refuses a feature, of these options or among `more`, that does not go with the estimator or with another.
    fn require(&self, is_bounded: bool, more: impl IntoIterator<Item = (Feature, Mention)>) -> Result<()> {
        let wanted: Vec<_> = more.into_iter().chain(self.features()).collect();
        self.estimator_spec(is_bounded)?.declaration().require(self.estimator(), &wanted)
    }

    fn of_tests(&self) -> [Flag; 3] {
        [
            (opt("hypothesis"), !self.hypothesis.is_empty()),
            (opt("adjust"), self.adjust.is_some()),
            (opt("max_p"), self.max_p.is_some()),
        ]
    }

    fn of_rows(&self) -> [Flag; 3] {
        [
            (opt("interval"), self.interval.is_some()),
            (opt("diagnostics"), self.diagnostics),
            (opt("keep"), !self.keep.is_empty()),
        ]
    }

    fn validate_values(&self) -> Result<()> {
        if let Some(most) = self.max_p.filter(|most| !(*most > 0.0 && *most <= 1.0)) {
            refuse!("{} must be above 0 and at most 1, not {most}", opt("max_p"));
        }
        if !(self.level > 0.0 && self.level < 1.0) {
            refuse!("{} must lie between 0 and 1, such as 0.95, not {}", opt("level"), self.level);
        }
        self.validate_strength()?;
        if let Some(quantile) = self.quantile.filter(|quantile| !(*quantile > 0.0 && *quantile < 1.0)) {
            refuse!("{} must lie between 0 and 1, such as 0.5 for the median, not {quantile}", opt("quantile"));
        }
        if self.cluster.len() > 2 {
            refuse!(
                "{} takes one or two columns, not {}; for one cluster of each combination, write a^b^c",
                opt("cluster"),
                self.cluster.len()
            );
        }
        if let Some(count) = self.permutations.filter(|count| !(1..=MAX_PERMUTATIONS).contains(count)) {
            refuse!("{} must be from 1 to {MAX_PERMUTATIONS}, not {count}", opt("permutations"));
        }
        if let Some(memory) = self.memory.filter(|memory| memory.0 < MIN_MEMORY) {
            refuse!("{} must be at least 1MB, not {} bytes", opt("memory"), memory.0);
        }
        if let Some(Step::Rows(0) | Step::Days(0) | Step::Months(0)) = self.step {
            refuse!("{} must be above zero", opt("step"));
        }
        match (self.window, self.min_rows, self.half_life) {
            (Some(Window::Rows(0) | Window::Months(0)), ..) => refuse!("{} must hold at least one row", opt("window")),
            (Some(Window::Seconds(length)), ..) | (.., Some(Span::Rows(length) | Span::Seconds(length)))
                if length.is_nan() || length <= 0.0 =>
            {
                refuse!("{} and {} must be above zero", opt("window"), opt("half_life"))
            }
            (Some(Window::Rows(rows)), Some(least), _) if least > rows => {
                refuse!("{} {least} is more than a window of {rows} rows can hold", opt("min_rows"))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a table that these options and their estimator cannot give.
    pub(crate) fn validate_table(&self, table: Table, spec: &Spec) -> Result<()> {
        let average = (Words("the average table"), table == Table::Average);
        apart(&[average], &[(opt("window"), self.window.is_some())], for_whole_groups())?;
        apart(
            &[(Words("saving a model"), table == Table::Records)],
            &[(opt("window"), self.window.is_some())],
            SAVE_WITHOUT_WINDOW,
        )?;
        let covariance = (table == Table::Covariance).then_some((Feature::Tests, Words("the covariance table")));
        spec.declaration().require(self.estimator(), covariance.as_slice())?;
        apart(
            &[(Words("a table of fitted values"), table.reads_rows())],
            &[(self.estimator(), spec.declaration().transforms_targets)],
            "its estimates are of normalised values, and not of the input's; test a combination as a hypothesis",
        )?;
        needs(&[(Words("the tests table"), table == Table::Tests)], &self.of_tests()[..1])?;
        needs(&[average], &[(opt("by"), !self.by.is_empty())])
    }

    /// Refuses a formula that these options do not go with.
    pub(crate) fn validate_formula(&self, formula: &Parsed<'_>) -> Result<()> {
        self.validate_curve(formula.curve())?;
        needs(&[(opt("ml"), self.ml)], &[(RANDOM_TERM, formula.is_mixed())])?;
        if formula.curve().is_some() {
            let kinds = [
                (opt("loss"), self.loss.is_some()),
                (opt("quantile"), self.quantile.is_some()),
                (opt("voom"), self.voom),
            ];
            apart(&kinds, &[(CURVE, true)], "choose one kind of model")?;
            apart(
                &self.constraints(),
                &[(CURVE, true)],
                message!("bound its parameters with {} and {}", opt("lower"), opt("upper")),
            )?;
            apart(
                &[(opt("link"), self.link.is_some())],
                &[(CURVE, true)],
                "the curve is the mean itself; write the inverse link in it",
            )?;
            return Spec::curve(self.family)?.declaration().require(CURVE, &self.features());
        }
        let scan = formula.is_scan().then_some((Feature::Scans, EACH));
        let of_formula = features_of_bars(formula.has_effects(), formula.has_instruments()).chain(scan);
        let bounds = Vec::from_iter(self.bounding_option().map(|name| (opt(name), true)));
        let others = [
            (opt("loss"), self.loss.is_some()),
            (opt("quantile"), self.quantile.is_some()),
            (opt("voom"), self.voom),
            (MIXED, formula.is_mixed()),
        ];
        apart(&bounds, &others, "bound least squares or a curve instead")?;
        apart(
            &bounds,
            &[(opt("family"), self.family.is_some())],
            message!("use {}, or write Poisson's mean as a curve with {}", opt("non_negative"), opt("parameters")),
        )?;
        self.validate_term_bounds()?;
        if formula.is_mixed() {
            let kinds = [
                (opt("family"), self.family.is_some()),
                (opt("loss"), self.loss.is_some()),
                (opt("quantile"), self.quantile.is_some()),
            ];
            let why = message!("that is linear, with normal errors; for levels that differ, use {}", opt("cluster"));
            apart(&kinds, &[(MIXED, true)], why)?;
            apart(&self.constraints(), &[(MIXED, true)], "its random effects are shrunk already, so choose one")?;
            return self.mixed_spec().declaration().require(MIXED, &Vec::from_iter(of_formula.chain(self.features())));
        }
        if formula.is_scan() {
            self.validate_scan(Table::Coefficients)?;
        }
        self.require(!bounds.is_empty(), of_formula)
    }

    /// Refuses a table of random effects unless the model `is_mixed`.
    pub(crate) fn validate_mixed_table(table: Table, is_mixed: bool) -> Result<()> {
        let tables = [
            (Words("the variances table"), table == Table::Variances),
            (Words("the random table"), table == Table::Random),
        ];
        needs(&tables, &[(RANDOM_TERM, is_mixed)])
    }

    /// Refuses what a scan cannot do, and any table of its but `coefficients`.
    pub(crate) fn validate_scan(&self, table: Table) -> Result<()> {
        let (scan, [hypothesis, ..]) = ([(EACH, true)], self.of_tests());
        let fits = [
            (opt("window"), self.window.is_some()),
            (opt("permutations"), self.permutations.is_some()),
            (opt("moderate"), self.moderate),
            (opt("pool"), self.pool),
        ];
        apart(
            &scan,
            &fits,
            "a scan makes one plain fit for each group, candidate and target; fit a hit alone for more",
        )?;
        self.require(false, [(Feature::Scans, EACH)])?;
        let others = (Words("predictions, saved models or other tables"), table != Table::Coefficients);
        let others = [&[hypothesis], &self.of_rows()[..], &[others]].concat();
        apart(&scan, &others, "a scan keeps only its candidates' coefficients; fit a hit alone for more")?;
        needs(
            &[(opt("lags"), self.lags.is_some())],
            &[(choice("se", "newey-west"), self.se == StandardErrors::NeweyWest)],
        )
    }

    /// For a run that makes only `table`, also refuses options that would not show in it.
    pub fn validate_for(&self, table: Table) -> Result<()> {
        self.spelled(self.check_rules_for(table))
    }

    /// The same for all that a run of the command makes, so that it is refused before any work.
    #[cfg(feature = "cli")]
    pub(crate) fn validate_outputs(&self, outputs: Outputs, formula: &Parsed<'_>) -> Result<()> {
        let Outputs { table, predict, save } = outputs;
        if formula.curve().is_some() || formula.is_mixed() {
            self.validate_formula(formula)?;
        }
        Self::validate_mixed_table(table, formula.is_mixed())?;
        if predict && !table.reads_rows() {
            refuse!(
                "{} prints the table `rows` or `scores`, and does not combine with another {}",
                opt("predict"),
                opt("table")
            );
        }
        let (predict, window) = ([(opt("predict"), predict)], [(opt("window"), self.window.is_some())]);
        apart(
            &predict,
            &[(opt("diagnostics"), self.diagnostics)],
            message!("those are of the rows that were fitted; use {}", choice("table", "rows")),
        )?;
        apart(&[(opt("save"), save)], &window, SAVE_WITHOUT_WINDOW)?;
        apart(&predict, &window, message!("{} has each row's forecast", choice("table", "rows")))?;
        if formula.is_scan() {
            self.validate_scan(if save { Table::Records } else { table })?;
        }
        self.validate_for(table)
    }

    fn check_rules_for(&self, table: Table) -> Result<()> {
        self.check_rules()?;
        self.validate_table(table, &self.estimator_spec(false)?)?;
        let average = (choice("table", "average"), table == Table::Average);
        let newey_west = (choice("se", "newey-west"), self.se == StandardErrors::NeweyWest);
        let robust = [(opt("se"), self.se != StandardErrors::Classical), (opt("cluster"), !self.cluster.is_empty())];
        let (coefficients, tests) = (
            (choice("table", "coefficients"), table == Table::Coefficients),
            (choice("table", "tests"), table == Table::Tests),
        );
        needs(&self.of_tests()[..1], &[tests])?;
        needs(&self.of_tests()[1..], &[coefficients, tests, average])?;
        needs(&[(opt("pool"), self.pool)], &[coefficients, average])?;
        let wide = (choice("table", "wide"), table == Table::Wide);
        needs(&[(opt("exponentiate"), self.exponentiate)], &[coefficients, tests, average, wide])?;
        needs(&self.of_rows(), &[(choice("table", "rows"), table == Table::Rows)])?;
        apart(
            &[robust[0], robust[1], (opt("moderate"), self.moderate)],
            &[(average.0, average.1 && !self.pool)],
            message!(
                "its errors come from the spread over the groups; for Newey-West there, give only {}",
                opt("lags")
            ),
        )?;
        needs(&[(opt("lags"), self.lags.is_some())], &[newey_west, average])?;
        needs(&[(opt("permutations"), self.permutations.is_some())], &[coefficients])
    }
}
