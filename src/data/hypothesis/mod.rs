//! Hypotheses as users write them, and what they ask of each fit's columns.
//!
//! `arm[b]` is a level's effect beside one baseline for the whole table, so it means the same in every fit.

mod parser;

use parser::{Equations, LinearCombination, Reference};

use crate::{
    base::{
        error::{Error, Result, refuse},
        message::{message, opt},
        text::{nearest, quote},
    },
    data::{
        design::{CategoryLevels, Design, Multiplier, TermColumn},
        formula::Formula,
    },
    numeric::{
        expression::Program,
        fits::{Dependences, Fit},
        inference::{
            delta::NonlinearHypothesis,
            hypothesis::{Constraint, Hypothesis, Scratch, Test},
        },
    },
};

/// A sum of weights counts as zero if |Σw| ≤ this × Σ|w|, since weights such as thirds do not cancel exactly.
const ZERO_SUM_TOLERANCE: f64 = 1e-12;

/// A hypothesis whose terms have been found in the formula, but whose levels have not been looked up in the data.
pub(crate) struct ParsedHypothesis<'a> {
    text: &'a str,
    sums: Vec<LinearCombination>,
    /// Empty for a linear hypothesis. Otherwise these functions of the sums are tested.
    functions: Vec<Program>,
}

/// Which columns of one variable a reference to a term selects.
#[derive(Clone, Copy, PartialEq)]
enum Choice {
    /// Each of its columns.
    All,
    Column(Multiplier),
    /// `None` for one that only other parts of the table have.
    Level(Option<u32>),
}

/// A multiple of the columns of a term, or of the intercept, that suit a choice for each variable.
struct Part {
    factor: f64,
    term: Option<usize>,
    choices: Vec<Choice>,
}

/// A hypothesis whose levels have been looked up in a design.
pub(crate) struct BoundHypothesis<'a> {
    design: &'a Design,
    /// The linear combinations that are tested, each with its constant.
    sums: Vec<(Vec<Part>, f64)>,
    functions: Vec<Program>,
}

/// A hypothesis about the coefficients of one layout.
pub(crate) enum LayoutHypothesis<'a> {
    Linear(Hypothesis),
    Nonlinear(NonlinearHypothesis<'a>),
}

impl LayoutHypothesis<'_> {
    pub fn constraints(&self) -> usize {
        match self {
            Self::Linear(hypothesis) => hypothesis.constraints(),
            Self::Nonlinear(hypothesis) => hypothesis.constraints(),
        }
    }

    pub fn test(&self, fit: &Fit<'_>, dependences: Option<&Dependences>, scratch: &mut Scratch) -> Option<Test> {
        match self {
            Self::Linear(hypothesis) => hypothesis.test(fit, dependences, scratch),
            Self::Nonlinear(hypothesis) => hypothesis.test(fit, dependences, scratch),
        }
    }
}

fn about(text: &str) -> impl Fn(Error) -> Error {
    move |why| why.about(message!("{} {}", opt("hypothesis"), quote(text)))
}

impl<'a> ParsedHypothesis<'a> {
    pub fn new(text: &'a str, formula: &Formula) -> Result<Self> {
        let Equations { sums, functions } = parser::parse(text, formula).map_err(about(text))?;
        let graphs = functions.iter().map(|function| function.graph(&[]));
        let functions = graphs.map(|(graph, root)| Program::with_gradient(&graph, [sums.len(), 0], root)).collect();
        Ok(Self { text, sums, functions })
    }

    /// What it names of each variable: levels, or the numbers of columns.
    pub fn picks<'b>(&'b self, formula: &'b Formula) -> impl Iterator<Item = (usize, &'b str)> {
        let references = self.sums.iter().flat_map(|sum| &sum.parts);
        let picks = references.filter_map(|(_, own)| Some(formula.terms[own.term?].iter().zip(&own.picks))).flatten();
        picks.filter_map(|(&variable, pick)| Some((variable, pick.as_deref()?)))
    }

    /// In a `partial` table, a level that it names may be absent.
    pub fn bind<'b>(&self, design: &'b Design, partial: bool) -> Result<BoundHypothesis<'b>> {
        let bind = |sum: &LinearCombination| {
            let mut parts = Vec::new();
            for (factor, reference) in &sum.parts {
                parts.extend(expand(*factor, reference, design, partial)?);
            }
            let whole = parts.iter().find(|part| part.choices.contains(&Choice::All)).and_then(|part| part.term);
            if let Some(term) =
                whole.filter(|_| sum.parts.len() > 1 || sum.constant != 0.0 || !self.functions.is_empty())
            {
                let term = quote(&design.plan.formula.label_of(term));
                refuse!(
                    "{term} stands for several columns, so it can only be tested alone; name one in square brackets"
                );
            }
            Ok((parts, sum.constant))
        };
        Ok(BoundHypothesis {
            design,
            functions: self.functions.clone(),
            sums: self.sums.iter().map(bind).collect::<Result<_>>().map_err(about(self.text))?,
        })
    }
}

/// A reference as parts: one, or two for each `[b vs a]` in it.
fn expand(factor: f64, Reference { term, picks }: &Reference, design: &Design, partial: bool) -> Result<Vec<Part>> {
    let mut parts = vec![Part { factor, term: *term, choices: Vec::new() }];
    let variables =
        term.iter().flat_map(|&term| design.plan.formula.terms[term].iter().zip(&design.coding.contrasts[term]));
    for ((&variable, &contrast), pick) in variables.zip(picks) {
        let choices = choose(variable, contrast, pick.as_deref(), design, partial)?;
        let longer = |part: &Part| {
            let with = |&(sign, choice): &(f64, Choice)| Part {
                factor: sign * part.factor,
                term: part.term,
                choices: [&part.choices[..], &[choice]].concat(),
            };
            choices.iter().map(with).collect::<Vec<_>>()
        };
        parts = parts.iter().flat_map(longer).collect();
    }
    Ok(parts)
}

/// What a pick takes of a variable, each with its sign.
fn choose(
    variable: usize,
    has_baseline: bool,
    pick: Option<&str>,
    design: &Design,
    partial: bool,
) -> Result<Vec<(f64, Choice)>> {
    let own = &design.plan.formula.variables[variable];
    let is_number = has_baseline && design.values.levels[variable].as_ref().is_some_and(|levels| levels.truth);
    let (name, columns) = (quote(&own.label), own.expression.numbered_columns().unwrap_or(0));
    let choice = match (design.values.levels[variable].as_ref().filter(|_| !is_number), pick) {
        (None, None) if columns == 0 => Choice::Column(Multiplier::Number),
        (_, None) => Choice::All,
        (None, Some(_)) if columns == 0 => refuse!("{name} is a number, and has no levels"),
        (None, Some(pick)) => match pick.trim().parse::<usize>() {
            Ok(number) if (1..=columns).contains(&number) => Choice::Column(Multiplier::Numbered(number as u32 - 1)),
            _ => refuse!("{name} has the columns [1] to [{columns}], and no [{}]", quote(pick)),
        },
        (Some(levels), Some(pick)) => {
            let find = |wanted: &str| {
                let found = spellings(wanted)
                    .map(|name| levels.labels.find_named(&levels.names, name, design.plan.learning.conventions()));
                found.filter_map(Result::transpose).next().transpose()
            };
            let level = |wanted: &str| match find(wanted)? {
                None if !partial => {
                    let nearest = nearest(wanted, levels.names.iter().map(String::as_str)).unwrap_or_default();
                    refuse!("{name} has no level {}; the nearest is {}", quote(wanted), quote(nearest))
                }
                found => Ok(Choice::Level(found)),
            };
            match pick.split_once(" vs ") {
                Some((first, second)) if find(pick)?.is_none() => {
                    return Ok(vec![(1.0, level(first)?), (-1.0, level(second)?)]);
                }
                _ => level(pick)?,
            }
        }
    };
    Ok(vec![(1.0, choice)])
}

/// A level as it is typed, and without any spaces or quotes around it.
pub(crate) fn spellings(wanted: &str) -> impl Iterator<Item = &str> {
    [wanted, wanted.trim().trim_matches(['"', '\'', '`'])].into_iter()
}

impl BoundHypothesis<'_> {
    /// Whether a sum depends on the table's baseline of a category whose levels it names, in fits that have another.
    ///
    /// A level's effect is its mean less the baseline's, and a term without the category is taken at the baseline. So
    /// the baseline cancels in `arm[b] - arm[c]` and in `Intercept + arm[b]`, but not in `arm[b]`.
    fn needs_lost_baseline(&self, parts: &[Part], seen: &[Vec<u32>]) -> bool {
        let Design { plan, coding, values, .. } = self.design;
        let terms = &plan.formula.terms;
        let has_baseline = |term: usize, variable| {
            terms[term].iter().zip(&coding.contrasts[term]).any(|own| own == (&variable, &true))
        };
        let choices = |part: &Part| -> Vec<(usize, Choice)> {
            part.term.iter().flat_map(|&term| terms[term].iter().copied()).zip(part.choices.iter().copied()).collect()
        };
        let depends_on = |variable: usize| {
            // For each choice of the other variables, the weights on the baseline.
            let mut weights: Vec<(Vec<(usize, Choice)>, f64)> = Vec::new();
            let mut is_named = false;
            for part in parts {
                let (own, others): (Vec<_>, Vec<_>) = choices(part).into_iter().partition(|own| own.0 == variable);
                let is_wider = |term: usize| {
                    has_baseline(term, variable)
                        && terms[term].iter().filter(|own| **own != variable).eq(others.iter().map(|own| &own.0))
                };
                match (&own[..], part.term) {
                    ([(_, Choice::Level(_))], Some(term)) if has_baseline(term, variable) => {
                        weights.push((others, -part.factor));
                        is_named = true;
                    }
                    ([], _) if (0..terms.len()).any(is_wider) => weights.push((others, part.factor)),
                    _ => {}
                }
            }
            let remains = |(others, _): &(Vec<_>, f64)| {
                let alike = || weights.iter().filter(|own| own.0 == *others).map(|own| own.1);
                alike().sum::<f64>().abs() > ZERO_SUM_TOLERANCE * alike().map(f64::abs).sum::<f64>()
            };
            is_named && weights.iter().any(remains)
        };
        values.levels.iter().enumerate().any(|(variable, levels)| {
            let is_lost = |levels: &CategoryLevels| {
                !levels.truth && levels.baseline_among(&seen[variable]) != levels.table_baseline
            };
            levels.as_ref().is_some_and(is_lost) && depends_on(variable)
        })
    }

    /// The constraints on the coefficients of one layout, or `None` if the layout lacks a level or a term that
    /// they need.
    pub fn of_layout(&self, layout: usize) -> Option<LayoutHypothesis<'_>> {
        let (formula, coding) = (&self.design.plan.formula, &self.design.coding);
        let (layout, first) = (&coding.layouts[layout], usize::from(formula.intercept));
        let columns = || (first..).zip(layout.columns.iter().map(|&column| &coding.columns[column]));
        let blank = |constant, of_whole_term| Constraint {
            weights: vec![0.0; first + layout.columns.len()],
            constant,
            of_whole_term,
        };
        let mut constraints = Vec::new();
        for (parts, constant) in &self.sums {
            if self.needs_lost_baseline(parts, &layout.seen) {
                return None;
            }
            // A reference to a whole term gives one constraint for each combination of the levels that it does not
            // name.
            let mut own: Vec<(Vec<Multiplier>, Constraint)> = Vec::new();
            let is_whole = parts[0].choices.contains(&Choice::All);
            own.extend((!is_whole).then(|| (Vec::new(), blank(*constant, false))));
            for part in parts {
                let Some(term) = part.term else {
                    own[0].1.weights[0] += part.factor;
                    continue;
                };
                for (&variable, choice) in formula.terms[term].iter().zip(&part.choices) {
                    if let Choice::Level(level) = choice {
                        layout.seen[variable].contains(level.as_ref()?).then_some(())?;
                    }
                }
                // A baseline has no column, and so no weight.
                for (place, open) in columns().filter_map(|(place, column)| Some((place, part.open(column, formula)?)))
                {
                    let at = own.iter().position(|(known, _)| *known == open).unwrap_or_else(|| {
                        own.push((open, blank(0.0, parts.len() == 1)));
                        own.len() - 1
                    });
                    own[at].1.weights[place] += part.factor;
                }
            }
            (!own.is_empty()).then_some(())?;
            constraints.extend(own.into_iter().map(|(_, constraint)| constraint));
        }
        match &self.functions[..] {
            [] => Hypothesis::new(constraints).map(LayoutHypothesis::Linear),
            functions => NonlinearHypothesis::new(constraints, functions).map(LayoutHypothesis::Nonlinear),
        }
    }
}

impl Part {
    /// If this part selects `column`, returns the column's factors for the variables whose levels the part does not
    /// name.
    fn open(&self, column: &TermColumn, formula: &Formula) -> Option<Vec<Multiplier>> {
        (Some(column.term) == self.term).then_some(())?;
        let mut open = Vec::new();
        for ((_, factor), choice) in column.parts(formula).zip(&self.choices) {
            match (*choice, factor) {
                (Choice::All, _) => open.push(factor),
                (Choice::Level(wanted), Multiplier::Level { level, .. }) if wanted == Some(level) => {}
                (choice, _) => (choice == Choice::Column(factor)).then_some(())?,
            }
        }
        Some(open)
    }
}
