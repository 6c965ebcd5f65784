//! What a design's levels say about its fits: their statuses, and which of their terms are tested.

use crate::{
    base::{
        error::{Result, refuse},
        message::opt,
        text::{first_few, quote},
    },
    data::design::{Design, FitLocation},
    model::options::Settings,
    numeric::{
        drivers::permutations::PValues,
        fits::{Fits, Status},
    },
};

/// Sets the statuses that depend on a group's levels, such as `too_many_terms`.
pub(super) fn set_level_statuses(design: &Design, fits: &mut [Fits], p_values: &mut [PValues]) {
    let layouts = &design.coding.layouts;
    if fits.is_empty() || (layouts.iter().all(|layout| !layout.overfull) && (p_values.is_empty() || layouts.len() == 1))
    {
        return;
    }
    for group in 0..design.values.groups.len() {
        let places = || (0..design.targets()).map(|target| (target, design.place(group, target)));
        // A target without a fit has no tests, and does not affect the other targets' family of tests.
        let mut tested =
            places().filter(|(target, place)| fits[place.batch].get(place.problem, *target).status().has_estimates());
        let is_split = tested.next().is_some_and(|(_, first)| tested.any(|(_, place)| place.layout != first.layout));
        for (target, FitLocation { batch, problem, layout }) in places() {
            let fit = fits[batch].get(problem, target);
            let (status, width) = (fit.status(), fit.estimates().len());
            if design.is_overfull(layout) {
                fits[batch].overrule(problem, target, Status::TooManyTerms);
            } else if let Some(p_values) = p_values.get_mut(batch).filter(|_| is_split) {
                p_values.family[(problem * design.targets() + target) * width..][..width].fill(f64::NAN);
                fits[batch].overrule(problem, target, if status == Status::Ok { Status::NoFamily } else { status });
            }
        }
    }
}

/// For each of the design's term names, whether it gets a permutation test.
pub(super) fn tested_terms(design: &Design, settings: &Settings) -> Result<Vec<bool>> {
    let formula = &design.plan.formula;
    if settings.spec.resampling.is_none() {
        return Ok(Vec::new());
    }

    let labels = formula.term_labels();
    let (first, names) = (usize::from(formula.intercept), design.term_names());
    let mut tested: Vec<bool> =
        (0..names.len()).map(|term| term >= first && design.plan.roles.tested.is_empty()).collect();
    if labels.is_empty() {
        refuse!("{} needs a term to test, and the formula has only an intercept", opt("permutations"));
    }
    for wanted in &design.plan.roles.tested {
        let Some(columns) = design.columns_named(wanted) else {
            let known = first_few(&labels, 12);
            refuse!("{} {} is not a term that can be tested; the terms are {known}", opt("test"), quote(wanted));
        };
        columns.into_iter().for_each(|column| tested[first + column] = true);
    }
    Ok(tested)
}
