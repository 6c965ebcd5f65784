//! Which columns a fit reads, and what for.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;

use super::{KnownLabels, Outcomes, PlannedMatrix, StartColumn, coding::coded_truths, levels::CategoryLevels};
use crate::{
    base::{
        error::{Error, Result, refuse},
        message::{choice, opt},
        text::quote,
    },
    data::{
        formula::{Expression, Formula, Lag, Names, Parsed, Variable, column_or_arithmetic, is_name_part},
        groups::{Groups, KeyColumn},
        input::{ColumnKind, InferredConventions, Input, Need, Role, is_bytes, value_type},
        labels::Digits,
    },
    numeric::{
        batch::MAX_TERMS,
        projection::Uninformative,
        spec::{Curve, Family},
    },
};

/// The columns that the options name, and the properties of the fit that decide how columns are read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Roles {
    pub by: Vec<String>,
    /// A column, or arithmetic.
    pub weights: Option<String>,
    /// For each way of clustering, a column or several joined by `^`.
    pub cluster: Vec<String>,
    /// The column whose labels are the folds of cross-validation. It reaches the core as clusters.
    pub folds: Option<String>,
    /// Whether the folds are runs of the order.
    pub has_runs: bool,
    /// The strengths among which cross-validation chooses, if they are given.
    pub strengths: Arc<[f64]>,
    /// The terms of a linear model that have bounds, by name.
    pub bounds: Vec<(String, [f64; 2])>,
    pub order: Option<String>,
    /// The column among whose equal values a lag looks, in place of the group.
    pub panel: Option<String>,
    /// The function of a curve's inputs, and the columns that its starts refer to.
    pub curve: Option<Curve>,
    pub starts: Vec<StartColumn>,
    /// Whether there is a fit for each row, which results name by the order.
    pub windowed: bool,
    /// Whether an order serves to look for autocorrelated residuals.
    pub checks_autocorrelation: bool,
    /// Whether lengths of time are measured along the order.
    pub timed: bool,
    /// The lengths that are counted on the order's calendar.
    pub window_months: Option<u32>,
    pub step_months: Option<u32>,
    pub step_days: Option<u32>,
    /// Whether the order column's numbers are YYYYMM, YYYYMMDD or plain, if that was decided from a larger table than
    /// this one.
    pub digits: Option<Digits>,
    /// The feature, if any, that requires distinct times within a group, as an error message names it.
    pub needs_distinct_times: Option<&'static str>,
    /// The terms that get tests of their own, whose names may hold levels.
    pub tested: Vec<String>,
    /// Whether the caller may write to the table's memory after the fit, so that changes must be detected.
    pub guarded: bool,
    /// Whether the table is one part of a larger one, so that a level that is named may be absent.
    pub partial: bool,
    pub matrices: Vec<PlannedMatrix>,
    /// The column that names the samples of the matrices, if it is not the first.
    pub id: Option<String>,
    /// The family of a GLM. A GLM takes the offset as a column, and other models subtract it from the targets.
    pub family: Option<Family>,
    /// The levels of fixed effects whose rows the estimator drops.
    pub uninformative: Uninformative,
    /// The levels of the targets that are categories, as far as they are known.
    pub outcomes: Outcomes,
    /// By column, the first level of the whole table, where these rows may lack it.
    pub first_levels: BTreeMap<String, String>,
}

impl Roles {
    /// Names that the table is likely to have.
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        let whole = self
            .by
            .iter()
            .chain(&self.weights)
            .chain(&self.cluster)
            .chain(&self.folds)
            .chain(&self.order)
            .chain(&self.panel)
            .chain(&self.id)
            .chain(self.starts.iter().map(|start| &start.column))
            .map(String::as_str);
        let combined =
            self.cluster.iter().filter(|way| way.contains('^')).flat_map(|way| way.split('^').map(str::trim));
        whole.chain(combined).chain(self.weights.iter().flat_map(|weights| weights.split(|c| !is_name_part(c))))
    }
}

/// Which input columns a fit reads. A *need* is one column in one role, and every column index here is an index into
/// `needs`.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub roles: Roles,
    pub needs: Vec<Need>,
    /// The column name of each need.
    pub names: Vec<String>,
    pub kinds: Vec<ColumnKind>,
    pub learning: InferredConventions,
    pub formula: Formula,
    pub keys: Vec<usize>,
    pub weights: Option<Expression<usize>>,
    /// One for each of the roles' starts.
    pub starts: Vec<Variable>,
    /// For each way of clustering, the needs whose combinations are the clusters.
    pub clusters: Vec<Vec<usize>>,
    pub order: Option<usize>,
    pub panel: Option<usize>,
    /// The need that names the samples of the matrices.
    pub id: Option<usize>,
    /// The needs that are only copied to the table of fitted values.
    pub kept: Vec<usize>,
    /// The number of parameters that `scale`, `poly` and `ns` estimate from each group.
    pub learnt_width: usize,
}

impl Plan {
    pub fn new(formula: &Parsed<'_>, roles: &Roles, input: &Input) -> Result<Self> {
        let (names, mut needs) = (Names::new(&input.names), Needs::default());
        let mut find = |option: &'static str, wanted: &[String], role| {
            let mut found = Vec::new();
            for name in wanted {
                let column = names.find(name).map_err(|why| Error::Input(why).about(opt(option)))?;
                if found.contains(&needs.index(column, role)) {
                    refuse!("{} names {} twice", opt(option), quote(name));
                }
                found.push(needs.index(column, role));
            }
            Ok(found)
        };
        let keys = find("by", &roles.by, Role::Key)?;

        let mut clusters = Vec::new();
        for way in &roles.cluster {
            let columns = if names.has(way) {
                vec![way.clone()]
            } else {
                way.split('^').map(|name| name.trim().to_owned()).collect()
            };
            let mut combined = find("cluster", &columns, Role::Label)?;
            combined.sort_unstable();
            if clusters.contains(&combined) {
                refuse!("{} names {} twice", opt("cluster"), quote(way));
            }
            clusters.push(combined);
        }
        clusters.extend(find("folds", roles.folds.as_slice(), Role::Label)?.into_iter().map(|need| vec![need]));
        let order = find("order", roles.order.as_slice(), Role::Order)?.pop();
        let panel = find("panel", roles.panel.as_slice(), Role::Label)?.pop();

        let weights = roles.weights.as_ref().map(|text| needs.take(&column_or_arithmetic(text, &names)?, false));
        let weights = weights.transpose().map_err(|why| why.about(opt("weights")))?;

        let start = |StartColumn { column, .. }: &StartColumn| {
            let found = names.find(column).map_err(|why| Error::Input(why).about(opt("start")))?;
            Ok(Variable::plain(column, needs.take(&Expression::Column(found), false)?))
        };
        let starts = roles.starts.iter().map(start).collect::<Result<_>>()?;

        let id = roles.id_among(&names)?.map(|column| needs.index(column, Role::Key));

        let matrices: Vec<_> = roles.matrices.iter().map(PlannedMatrix::names).collect();
        let mut formula =
            formula.resolve(&names, &matrices, needs.list.iter().map(|need| need.column).chain(input.indexes()))?;
        roles.require_matrices(&formula)?;
        let members = formula.each.iter_mut().flat_map(|each| &mut each.members);
        let members = members.chain(formula.curve_inputs.iter_mut().flatten());
        for target in &mut formula.targets {
            roles.spell_out(&mut target.expression, |column| &input.names[column]);
        }
        for Variable { expression, category, .. } in
            formula.variables.iter_mut().chain(&mut formula.targets).chain(members)
        {
            *expression = needs.take(expression, category.is_some())?;
        }
        formula.offset = formula.offset.map(|offset| needs.take(&offset, false)).transpose()?;
        needs.absorb(&mut formula.effects, &clusters.concat());
        // If all variables come from matrices, read one column anyway to count the rows.
        if needs.list.is_empty() && !matrices.is_empty() && !input.names.is_empty() {
            needs.index(0, Role::Key);
        }
        let mut plan = Self { weights, starts, clusters, order, panel, id, ..needs.plan(roles, input, formula, keys)? };
        for expression in plan.formula.expressions_mut().chain(&mut plan.weights) {
            expression.rewrite(&mut |part| {
                if let Expression::Basis(basis, at, _) = part {
                    (*at, plan.learnt_width) = (plan.learnt_width, plan.learnt_width + basis.parameters());
                }
            });
        }
        plan.check().map(|()| plan)
    }

    /// Refuses a formula and options that do not go together.
    fn check(&self) -> Result<()> {
        let (roles, has_lag) = (&self.roles, !self.lags().is_empty());

        if has_lag && self.order.is_none() {
            refuse!("a lag needs {} to say which rows are earlier", opt("order"));
        }
        if self.panel.is_some() && !has_lag {
            refuse!(
                "{} needs a lag in the formula; for a window or errors along each series, use {}",
                opt("panel"),
                opt("by")
            );
        }
        let is_used = roles.has_runs || (roles.checks_autocorrelation && self.formula.each.is_none());
        if self.order.is_some() && !(is_used || has_lag || roles.windowed || roles.needs_distinct_times.is_some()) {
            refuse!(
                "{} needs {} or {} or a lag in the formula",
                opt("order"),
                opt("window"),
                choice("se", "newey-west")
            );
        }
        if roles.windowed && self.learnt_width > 0 {
            refuse!(
                "scale, poly and ns do not combine with {}: they are fixed by all of a group's rows, the later ones too; poly(x, 2, raw=TRUE) is not",
                opt("window")
            );
        }
        if self.formula.width() > MAX_TERMS {
            refuse!("the formula has more than {MAX_TERMS} terms, which is the limit");
        }
        self.check_targets()
    }

    /// The same keys and terms in new data, with the targets that it has. Each variable that has
    /// `levels` stays a category, whatever its new values look like.
    pub fn for_new_data(&self, levels: &[Option<CategoryLevels>], input: &Input) -> Result<Self> {
        let (names, mut needs) = (Names::new(&input.names), Needs::default());
        let column = |need: usize| names.find(&self.names[need]).map_err(Error::Input);
        let keys = self.keys.iter().map(|&key| Ok(needs.index(column(key)?, Role::Key))).collect::<Result<_>>()?;
        // A matrix's variable is a column of new data, under its own name.
        let mut take = |own: &Expression<usize>, is_category| {
            let mut found = own.clone();
            found.rewrite(&mut |part| {
                if let Expression::Column(need) = *part
                    && let Role::Date(date_part) = self.needs[need].role
                {
                    *part = Expression::Date(date_part, need);
                }
            });
            let mut found = found.try_map(&mut |&need, _| column(need))?;
            if let Some(column) =
                self.variable_in(own).map(|name| names.find(name).map_err(Error::Input)).transpose()?
            {
                found.rewrite(&mut |part| {
                    if let Expression::Matrix(..) = part {
                        *part = Expression::Column(column);
                    }
                });
            }
            needs.take(&found, is_category)
        };
        let mut formula = self.formula.clone();
        for (index, (variable, levels)) in formula.variables.iter_mut().zip(levels).enumerate() {
            variable.expression = match self.formula.is_instrument(index) {
                true => Expression::Number(0.0),
                false => take(&variable.expression, levels.as_ref().is_some_and(|levels| !levels.truth))?,
            };
        }
        for Variable { expression, .. } in formula.curve_inputs.iter_mut().flatten() {
            *expression = take(expression, false)?;
        }
        formula.offset = formula.offset.map(|offset| take(&offset, false)).transpose()?;
        for Variable { expression, .. } in &mut formula.targets {
            self.roles.spell_out(expression, |need| &self.names[need]);
            let order = self.order.iter().chain(&self.panel).filter(|_| !lags([&*expression].into_iter()).is_empty());
            let present = expression.columns().into_iter().chain(order).all(|&need| names.has(&self.names[need]))
                && self.variable_in(expression).is_none_or(|name| names.has(name));
            *expression = if present { take(expression, false)? } else { Expression::Number(f64::NAN) };
        }
        for need in formula.effects.iter_mut().flatten() {
            *need = column(*need)?;
        }
        needs.absorb(&mut formula.effects, &[]);
        let order = self.order.filter(|_| !lags(formula.expressions()).is_empty());
        let order = order.map(|need| column(need).map(|column| needs.index(column, Role::Order))).transpose()?;
        let panel = self.panel.filter(|_| order.is_some());
        let panel = panel.map(|need| column(need).map(|column| needs.index(column, Role::Label))).transpose()?;
        // If the formula uses no column of the new data, read one anyway to count the rows.
        if needs.list.is_empty() && !input.names.is_empty() {
            needs.index(0, Role::Key);
        }
        let roles = Roles {
            guarded: false,
            needs_distinct_times: None,
            digits: None,
            matrices: Vec::new(),
            ..self.roles.clone()
        };
        Ok(Self { order, panel, learnt_width: self.learnt_width, ..needs.plan(&roles, input, formula, keys)? })
    }

    /// All expressions that the fit evaluates, starting with the formula's variables.
    pub fn expressions(&self) -> impl Iterator<Item = &Expression<usize>> {
        self.formula.expressions().chain(&self.weights).chain(self.starts.iter().map(|start| &start.expression))
    }

    pub fn lags(&self) -> Vec<Lag> {
        lags(self.expressions())
    }

    /// Whether the distances between the order's values matter, beside their order.
    pub fn measures_order(&self) -> bool {
        self.roles.timed || self.uses_calendar() || !self.lags().is_empty()
    }

    /// Whether months or days are counted along the order, in its own time zone.
    pub fn uses_calendar(&self) -> bool {
        let Roles { window_months, step_months, step_days, .. } = self.roles;
        window_months.or(step_months).or(step_days).is_some()
            || self.lags().iter().any(|lag| matches!(lag, Lag::Months(_)))
    }

    /// Whether a lag may have to look in another group.
    pub fn lags_across_groups(&self) -> bool {
        self.panel.is_some_and(|panel| self.keys.iter().any(|&key| self.needs[key].column != self.needs[panel].column))
    }

    /// A need's values as a formula would name them, if they are a part of its column's dates.
    pub fn date_part(&self, need: usize) -> Option<String> {
        let Role::Date(part) = self.needs[need].role else { return None };
        Some(format!("{}(`{}`)", part.name(), self.names[need]))
    }

    /// What [`Roles::first_levels`] calls a need.
    pub fn level_key(&self, need: usize) -> String {
        self.date_part(need).unwrap_or_else(|| self.names[need].clone())
    }

    /// By need, the labels that it is compared with.
    pub fn compared(&self) -> BTreeMap<usize, Vec<&str>> {
        let mut compared: BTreeMap<usize, Vec<&str>> = BTreeMap::new();
        for part in self.expressions().flat_map(Expression::parts) {
            if let Expression::Is(need, label) = part {
                compared.entry(*need).or_default().push(label);
            }
        }
        compared
    }

    /// Groups rows by the keys among `columns`, which it takes.
    pub fn groups(&self, columns: &mut [Vec<ArrayRef>], starts: Vec<usize>, known: &KnownLabels) -> Result<Groups> {
        let key = |&need: &usize| KeyColumn {
            name: &self.names[need],
            pieces: std::mem::take(&mut columns[need]),
            collation: known.collation(self, need),
        };
        Groups::new(self.keys.iter().map(key).collect(), starts)
    }

    /// The needs that are categories, going by a piece of each.
    pub fn categories<'a>(&'a self, columns: &'a [ArrayRef]) -> impl Iterator<Item = usize> + 'a {
        self.formula.variables.iter().filter_map(|variable| {
            variable.expression.unchanged().copied().filter(|&need| is_category(variable, &columns[need]))
        })
    }

    /// Whether the design depends on which labels the whole table has, going by a piece of each need.
    pub fn has_levels(&self, columns: &[ArrayRef]) -> bool {
        self.categories(columns).next().is_some()
            || !self.compared().is_empty()
            || !self.formula.effects.is_empty()
            || !self.labelled_targets(|need| &columns[need]).is_empty()
            || !coded_truths(&self.formula, &|_| false, &|need| &columns[need]).is_empty()
    }

    /// The levels of a variable that are named: its baseline, and those in tested or bounded terms such as `arm[b vs a]`.
    pub fn named_levels(&self, variable: &Variable) -> Vec<String> {
        let in_term = |term: &String| {
            let (_, rest) = term.split_once(&format!("{}[", variable.label))?;
            let inside = rest.split_once("]:").map_or(rest.strip_suffix(']'), |(inside, _)| Some(inside))?;
            Some(inside.splitn(2, " vs ").map(str::to_owned).collect::<Vec<_>>())
        };
        variable
            .category
            .iter()
            .flatten()
            .cloned()
            .chain(
                self.roles
                    .tested
                    .iter()
                    .chain(self.roles.bounds.iter().map(|own| &own.0))
                    .filter_map(in_term)
                    .flatten(),
            )
            .collect()
    }

    /// Each need's name and role.
    pub fn uses(&self) -> Vec<(&str, Role)> {
        self.names.iter().zip(&self.needs).map(|(name, need)| (name.as_str(), need.role)).collect()
    }

    pub fn name_list(&self) -> Vec<&str> {
        self.names.iter().map(String::as_str).collect()
    }
}

/// The distinct lags in some expressions.
fn lags<'a>(expressions: impl Iterator<Item = &'a Expression<usize>>) -> Vec<Lag> {
    let mut lags = Vec::new();
    for part in expressions.flat_map(Expression::parts) {
        if let Expression::Lag(lag, _) = part
            && !lags.contains(lag)
        {
            lags.push(*lag);
        }
    }
    lags
}

pub(super) fn is_text(piece: &ArrayRef) -> bool {
    is_bytes(value_type(piece.data_type()))
}

/// Whether a plain variable with such values is a category: text is, and so is what the formula or
/// the data's owner declares one, such as a pandas categorical.
pub(super) fn is_category(variable: &Variable, piece: &ArrayRef) -> bool {
    variable.category.is_some() || is_text(piece) || matches!(piece.data_type(), DataType::Dictionary(..))
}

#[derive(Default)]
struct Needs {
    list: Vec<Need>,
    indices: HashMap<Need, usize>,
    /// The needs that some expression reads.
    taken: HashSet<usize>,
}

impl Needs {
    fn index(&mut self, column: usize, role: Role) -> usize {
        *self.indices.entry(Need { column, role }).or_insert_with_key(|need| {
            self.list.push(*need);
            self.list.len() - 1
        })
    }

    /// Replaces the column indices of fixed effects with needs. These are separate from a category's need of the same
    /// column, which a saved model recodes.
    fn absorb(&mut self, effects: &mut [Vec<usize>], clusters: &[usize]) {
        let mut own: HashMap<usize, usize> = HashMap::new();
        own.extend(
            clusters.iter().map(|&need| (self.list[need].column, need)).filter(|(_, need)| !self.taken.contains(need)),
        );
        for column in effects.iter_mut().flatten() {
            *column = *own.entry(*column).or_insert_with_key(|&column| {
                self.list.push(Need { column, role: Role::Label });
                self.list.len() - 1
            });
        }
    }

    /// Rewrites an expression's column indices as needs, and adds the needs that are new.
    fn take(&mut self, expression: &Expression<usize>, is_category: bool) -> Result<Expression<usize>> {
        let role = |own: Role| if is_category && own == Role::Value { Role::Label } else { own };
        let mut taken = expression.try_map(&mut |&column, own| Ok::<_, Error>(self.index(column, role(own))))?;
        taken.rewrite(&mut |part| {
            if let Expression::Date(_, need) = *part {
                *part = Expression::Column(need);
            }
        });
        self.taken.extend(taken.columns());
        Ok(taken)
    }

    fn plan(self, roles: &Roles, input: &Input, formula: Formula, keys: Vec<usize>) -> Result<Plan> {
        if self.list.is_empty() {
            refuse!("the formula uses no column");
        }
        let kind =
            |need: &Need| if let Role::Date(_) = need.role { ColumnKind::Typed } else { input.kind(need.column) };
        Ok(Plan {
            roles: roles.clone(),
            names: self.list.iter().map(|need| input.names[need.column].trim().to_owned()).collect(),
            kinds: self.list.iter().map(kind).collect(),
            learning: input.learning.clone(),
            needs: self.list,
            formula,
            keys,
            weights: None,
            starts: Vec::new(),
            clusters: Vec::new(),
            kept: Vec::new(),
            order: None,
            panel: None,
            id: None,
            learnt_width: 0,
        })
    }
}
