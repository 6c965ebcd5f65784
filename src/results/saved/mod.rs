//! Saved models: one Parquet file, with a row for each fit and the rest in its metadata. `docs/saved.md` has the format.

mod checksums;
mod columns;
mod effects;
mod file;
mod restore;
mod write;

pub(crate) use file::SavedFile;
pub(crate) use restore::Restored;
use serde::{Deserialize, Serialize};
pub(super) use write::records;
pub(crate) use write::save;

use crate::data::{
    design::{NamedQuantities, Plan, PlannedMatrix, Quantities},
    input::{ColumnKind, Conventions},
};

/// The newest version of the format. It goes up when earlier releases would misread a file, and a file gets the lowest
/// that is right for it. Every later release must still open the earlier versions.
const VERSION: u32 = 2;

const VERSION_KEY: &str = "manyfit.format";
const HEADER_KEY: &str = "manyfit.model";

/// The metadata of a column of levels, which holds the name of their variable.
const LEVELS_KEY: &str = "manyfit.levels";

/// The same for truth values that are a category only where each gets a column.
const TRUTH_KEY: &str = "manyfit.truth";

/// More metadata of a column of levels: the first level of the table, which perhaps no fit has seen.
const FIRST_LEVEL_KEY: &str = "manyfit.first";

/// The column of a fit's estimated degrees of freedom.
const FREEDOMS: &str = "freedoms";

/// The columns of a fit's permutation p-values.
const PERMUTED: [&str; 2] = ["permutation_p_values", "family_p_values"];

/// The metadata that applies to all fits in a file.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Header {
    /// The format's version, which is stored under its own metadata key.
    #[serde(skip)]
    version: u32,
    pub formula: String,
    /// The input's columns that the formula and the options use, in its order.
    pub columns: Vec<String>,
    /// The options that differ from their defaults.
    pub options: serde_json::Map<String, serde_json::Value>,
    /// How the input wrote its labels.
    conventions: Conventions,
    kinds: Vec<(String, ColumnKind)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    matrices: Vec<SavedMatrix>,
    /// What the columns held, which new data must hold too. Files of release 0.2 lack it.
    #[serde(default)]
    quantities: NamedQuantities,
    /// For a fit of an xarray Dataset, its cells, as the Python package describes them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grid: Option<serde_json::Value>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct SavedMatrix {
    name: String,
    by_id: bool,
    variables: Vec<String>,
    /// Whether targets have their variable's name alone. Release 0.2 named them after their transform too.
    #[serde(default)]
    bare_targets: bool,
}

impl Header {
    pub fn new(
        formula: &str,
        columns: &[String],
        options: serde_json::Map<String, serde_json::Value>,
        plan: &Plan,
        quantities: &Quantities,
    ) -> Self {
        let variables = plan.formula.variables.iter().filter_map(|variable| variable.expression.unchanged());
        let labels = plan
            .keys
            .iter()
            .chain(variables)
            .chain(plan.formula.effects.iter().flatten())
            .filter(|&&need| plan.kinds[need] != ColumnKind::Typed);
        let kinds = labels.map(|&need| (plan.names[need].clone(), plan.kinds[need]));
        let (formula, columns) = (formula.to_owned(), columns.to_vec());
        let saved = |PlannedMatrix { name, by_id, variables, .. }: &PlannedMatrix| SavedMatrix {
            name: name.clone(),
            by_id: *by_id,
            bare_targets: plan.names_targets_by_variable(),
            variables: variables.iter().flatten().map(str::to_owned).collect(),
        };
        let matrices = plan.roles.matrices.iter().filter(|matrix| !matrix.is_column).map(saved).collect();
        Self {
            version: if plan.formula.may_code_a_ref() && !plan.formula.refs_come_first { 2 } else { 1 },
            formula,
            columns,
            options,
            conventions: plan.learning.conventions(),
            kinds: kinds.collect(),
            matrices,
            quantities: quantities.named(plan),
            grid: None,
        }
    }

    /// The matrices that its formula names, without their values.
    pub fn matrices(&self) -> Vec<PlannedMatrix> {
        self.matrices.iter().map(|own| PlannedMatrix::new(&own.name, own.by_id, &own.variables)).collect()
    }

    /// Adds the saved facts about the columns' values to a plan that was made from their names alone.
    pub fn apply_to(&self, plan: &mut Plan) {
        let kinds: std::collections::HashMap<_, _> = self.kinds.iter().cloned().collect();
        plan.kinds =
            (0..plan.names.len()).map(|need| kinds.get(&plan.level_key(need)).copied().unwrap_or_default()).collect();
        plan.learning.learn(self.conventions);
        if self.matrices.iter().any(|matrix| matrix.bare_targets) {
            plan.name_targets_by_variable();
        }
        plan.formula.refs_come_first = self.version == 1;
    }
}
