//! Recovers the fixed effects of a fit, and which combinations of its levels are estimable.

use std::sync::Arc;

use super::regression::Regressor;
use crate::{
    base::vectors::{add_multiple, scattered},
    numeric::{
        fits::{Absorbed, ESTIMABLE_TOLERANCE, FittedLevels, Status},
        projection::{AbsorbedColumn, Components, Projection},
    },
};

/// The target's effects less those of the terms times their slopes.
pub(super) fn values(
    levels: Arc<FittedLevels>,
    terms: &[AbsorbedColumn],
    slopes: &[f64],
    target: &AbsorbedColumn,
) -> Absorbed {
    let mut values = target.effects.clone();
    for (term, slope) in terms.iter().zip(slopes).filter(|(_, slope)| !slope.is_nan()) {
        add_multiple(&mut values, -slope, &term.effects);
    }
    values.iter_mut().for_each(|value| *value *= target.unit);
    Absorbed::new(levels, values)
}

/// The levels, with a generic vector of the null space of the dummies and the terms. A slope is NaN if it is collinear.
pub(super) fn levels(
    regressor: &mut Regressor<'_>,
    terms: &[AbsorbedColumn],
    slopes: &[f64],
) -> Result<FittedLevels, Status> {
    let projection = regressor.projection;
    let (mut of_terms, mut of_levels) = (vec![0.0; terms.len()], null_vector(projection)?);
    let is_collinear = slopes.iter().any(|slope| slope.is_nan());
    let dependences = is_collinear.then(|| regressor.dependences(terms, slopes)).transpose()?;
    if let Some(dependences) = &dependences {
        of_levels.resize(projection.levels(), 0.0);
        let size = |term: &AbsorbedColumn| {
            let within = (term.length + term.rounding * 100.0 / ESTIMABLE_TOLERANCE) / projection.weights.total.sqrt();
            within + term.effects.iter().fold(0.0, |largest, effect| effect.abs().max(largest))
        };
        let sizes: Vec<f64> = terms.iter().map(size).collect();
        match dependences.combinations() {
            None => of_terms.fill(f64::NAN),
            Some(combinations) => combinations.enumerate().for_each(|(index, factors)| {
                let size: f64 = factors.iter().zip(&sizes).map(|(factor, size)| factor.abs() * size).sum();
                add_multiple(&mut of_terms, (1.0 + scattered(index)) / if size > 0.0 { size } else { 1.0 }, factors);
            }),
        }
        for (factor, term) in of_terms.iter_mut().zip(terms) {
            add_multiple(&mut of_levels, -*factor, &term.effects);
            *factor /= term.unit;
        }
    }
    Ok(FittedLevels {
        keys: projection.effects.iter().map(|effect| (effect.width, effect.keys.clone())).collect(),
        null: if of_levels.is_empty() { of_levels } else { [of_terms, of_levels].concat() },
        dependences: dependences.map(Arc::new),
    })
}

/// A value for each level, whose sum is zero in just the combinations of levels that are estimable. Empty if all are.
fn null_vector(projection: &Projection<'_>) -> Result<Vec<f64>, Status> {
    Ok(match projection.effects {
        [] | [_] => Vec::new(),
        [first, second] => Some(Components::new(first, second))
            .filter(|components| components.count > 1)
            .map_or(Vec::new(), Components::marks),
        // Arbitrary effects and those that the projection recovers from their sum differ by a vector of the null space.
        [first, ..] => {
            let arbitrary: Vec<f64> =
                (0..projection.levels()).map(|level| (1e4 * scattered(level + 1)).sin()).collect();
            let mut sum = AbsorbedColumn::new(vec![0.0; projection.weights.rows], 1e-12);
            projection.add_dummies(&arbitrary, &mut sum.values);
            projection.absorb(&mut sum)?;
            sum.effects[..first.count()].iter_mut().for_each(|effect| *effect += sum.shift);
            arbitrary.iter().zip(sum.effects).map(|(arbitrary, recovered)| arbitrary - recovered).collect()
        }
    })
}
