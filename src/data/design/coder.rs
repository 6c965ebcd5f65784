//! Gives codes to a table's labels, in each of the roles that a column of them can have.

use super::{
    CategoryLevels, Design, KnownLabels, Plan, Values, about, coding::coded_truths, levels::CodedLabels,
    numbers::Numbers, plan::is_category,
};
use crate::{
    base::error::{Result, refuse},
    data::{
        formula::{Expression, loose},
        labels::{Labels, Quantity},
    },
    numeric::batch::segments,
};
use arrow_array::ArrayRef;
use hashbrown::HashMap;
use unicode_normalization::UnicodeNormalization;

pub(super) struct Coder<'a> {
    pub values: &'a mut Values,
    pub plan: &'a Plan,
    /// By need, in pieces.
    pub columns: &'a [Vec<ArrayRef>],
    pub known: &'a KnownLabels,
    /// If the table is new data, the design whose codes it takes on.
    pub fitted: Option<&'a Design>,
}

/// A column that has been coded.
struct Coded {
    /// The column's own labels, even if its codes are those of the fitted labels.
    labels: Labels,
    has_missing: bool,
}

impl Coder<'_> {
    pub fn code(mut self) -> Result<()> {
        self.effects()?;
        let formula = &self.plan.formula;
        let instruments = formula.variables.iter().enumerate().filter(|(index, _)| formula.is_instrument(*index));
        self.values.required.extend(instruments.map(|(_, variable)| variable.expression.clone()));
        self.clusters()?;
        self.categories()?;
        if self.fitted.is_some() {
            // New data has the fits' truth values among its levels, and their outcomes spelled out in its plan.
            return self.comparisons();
        }
        self.truths()?;
        self.comparisons()?;
        self.outcomes()
    }

    /// Replaces a column with its codes: its own, or those among the `fitted` labels.
    fn column(&mut self, need: usize, fitted: Option<&Labels>) -> Result<Coded> {
        let (plan, known, pieces) = (self.plan, self.known, &self.columns[need]);
        let name = &plan.names[need];
        let all = known.with_distinct(plan, need, pieces).map_err(about(name))?;
        let mut named = CodedLabels::new(&all, pieces.len(), known.collation(plan, need)).map_err(about(name))?;
        match fitted {
            Some(fitted) => named.recode_as(fitted).map_err(about(name))?,
            None => self.values.warnings.extend(named.labels.warning(name)),
        }
        self.values.quantities.set(need, named.labels.quantity());
        let coded = Coded { labels: named.labels.clone(), has_missing: named.has_missing() };
        self.values.columns[need] = Some(named.into_numbers(&self.values.groups));
        Ok(coded)
    }

    fn effects(&mut self) -> Result<()> {
        let fitted = self.fitted.map(|design| (design, design.plan.formula.effects.concat()));
        for (index, need) in self.plan.formula.effects.concat().into_iter().enumerate() {
            if !self.values.absorbed.contains_key(&need) {
                let fitted = fitted.as_ref().map(|(design, needs)| &design.values.absorbed[&needs[index]]);
                let Coded { labels, has_missing } = self.column(need, fitted)?;
                self.values.required.extend(has_missing.then_some(Expression::Column(need)));
                self.values.absorbed.insert(need, labels);
            }
        }
        Ok(())
    }

    fn clusters(&mut self) -> Result<()> {
        let mut coded = self.plan.absorbed();
        for (way, needs) in self.plan.clusters.iter().enumerate() {
            for &need in needs.iter().filter(|&&need| coded.insert(need)) {
                let Coded { has_missing, .. } = self.column(need, None)?;
                self.values.required.extend(has_missing.then_some(Expression::Column(need)));
            }
            if needs.len() > 1 {
                let codes = self.combinations(needs);
                self.values.combined_clusters.insert(way, self.values.columns.len());
                self.values.columns.push(Some(Numbers::of_grouped(codes)));
            }
        }
        Ok(())
    }

    /// For each row in the grouped order, a number that is equal just where all these coded columns are.
    fn combinations(&self, needs: &[usize]) -> Vec<u32> {
        let mut codes = vec![0; self.values.groups.rows()];
        for (index, &need) in needs.iter().enumerate() {
            let mut numbers = HashMap::<(u32, u32), u32, foldhash::fast::FixedState>::default();
            for rows in segments(0..codes.len(), 4096) {
                let levels = self.values.collect(&Expression::Column(need), rows.clone());
                // A missing level counts as 0 here, but its row is left out of every fit.
                for (code, level) in codes[rows].iter_mut().zip(levels.into_iter().map(|level| level as u32)) {
                    let next = numbers.len() as u32;
                    *code = if index == 0 { level } else { *numbers.entry((*code, level)).or_insert(next) };
                }
            }
        }
        codes
    }

    /// Gives each variable its levels, or none.
    fn categories(&mut self) -> Result<()> {
        let plan = self.plan;
        for (index, variable) in plan.formula.variables.iter().enumerate() {
            let fitted = self.fitted.and_then(|design| design.values.levels[index].as_ref());
            let is_coded = |&&need: &&usize| match self.fitted {
                Some(_) => fitted.is_some_and(|levels| !levels.truth),
                None => self.known.distinct(need).is_some() || is_category(variable, &self.columns[need][0]),
            };
            let Some(&need) = variable.expression.unchanged().filter(is_coded) else {
                self.values.levels.push(fitted.cloned());
                continue;
            };
            let Coded { labels, has_missing } = self.column(need, fitted.map(|levels| &levels.labels))?;
            if has_missing || variable.expression != Expression::Column(need) {
                self.values.required.push(variable.expression.clone());
            }
            let levels = fitted.cloned().map_or_else(|| CategoryLevels::of(labels, variable, plan), Ok);
            let mut levels = levels.map_err(about(&plan.names[need]))?;
            if plan.roles.partial && self.fitted.is_none() {
                // Normalise the names to NFC: another part may hold the same level in another Unicode form, and must
                // name its terms alike.
                levels.names.iter_mut().for_each(|name| *name = name.nfc().collect());
            }
            self.values.levels.push(Some(levels));
        }
        Ok(())
    }

    fn truths(&mut self) -> Result<()> {
        let Self { values, columns, plan: Plan { formula, .. }, .. } = self;
        for index in coded_truths(formula, &|index| values.levels[index].is_some(), &|need| &columns[need][0]) {
            values.levels[index] = Some(CategoryLevels::truth()?);
            values.required.push(formula.variables[index].expression.clone());
        }
        Ok(())
    }

    /// Finds the code of each label that a column is compared with.
    fn comparisons(&mut self) -> Result<()> {
        let plan = self.plan;
        for (need, labels) in plan.compared() {
            let about = about(&plan.names[need]);
            // A column that is a category too has its codes.
            let variables = plan.formula.variables.iter().zip(&self.values.levels);
            let mut coded = variables.filter(|(own, _)| own.expression.unchanged() == Some(&need));
            let levels = match coded.find_map(|(_, levels)| levels.clone()) {
                Some(levels) => levels,
                None => {
                    let labels = self.column(need, None)?.labels;
                    self.require_dates(need, &labels).and_then(|()| CategoryLevels::new(labels)).map_err(&about)?
                }
            };
            let code = |label: &str| Ok((label.to_owned(), levels.find(label, plan, self.fitted.is_none())?));
            let codes = labels.into_iter().map(code).collect::<Result<_>>().map_err(about)?;
            self.values.compared.insert(need, codes);
        }
        Ok(())
    }

    /// Refuses new text that is not all dates where dates were fitted, since it would equal no date and show no status.
    fn require_dates(&self, need: usize, labels: &Labels) -> Result<()> {
        let Some(Design { plan, values, .. }) = self.fitted else { return Ok(()) };
        let mut fitted = (0..plan.needs.len()).filter(|&own| loose(&plan.names[own]) == loose(&self.plan.names[need]));
        if labels.len() > 0
            && labels.quantity().is_none()
            && fitted.any(|own| values.quantities.get(own) == Some(Quantity::Dates))
        {
            refuse!("it held dates when it was fitted, but holds other text in the new data");
        }
        Ok(())
    }

    /// Codes a binomial's categorical targets as 0 and 1.
    fn outcomes(self) -> Result<()> {
        let Self { values, plan, columns, known, .. } = self;
        let labelled = plan.labelled_targets(|need| &columns[need][0]);
        let is_labelled = |need: &usize| labelled.contains(need) || known.distinct(*need).is_some();
        for need in plan.plain_targets().map(|(need, _)| need).filter(is_labelled) {
            let (named, levels) = known.code_outcomes(plan, need, &columns[need])?;
            values.warnings.extend(named.labels.warning(&plan.names[need]));
            values.columns[need] = Some(named.into_numbers(&values.groups));
            values.outcomes.insert(need, levels);
        }
        Ok(())
    }
}
