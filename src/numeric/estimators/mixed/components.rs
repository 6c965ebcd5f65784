//! The random effects of one sample, as components: columns with one covariance matrix, and the factor that they vary by.

use std::ops::Range;

use crate::{
    base::vectors::add_multiple,
    numeric::{
        batch::{RandomTerm, Sample},
        fits::Status,
        linalg::tolerances::negligible_length,
        projection::Effect,
    },
};

pub(super) struct Component {
    /// The batch's random term that it belongs to, and the place of its first column among that term's.
    pub term: usize,
    pub first_in_term: usize,
    /// Its columns Z·T. They are orthogonal, and a level's sum of squares is 1 on average. So a timestamp is as good
    /// a slope as any, and a variance of 1 is one that the data can just tell from zero.
    pub columns: Vec<Vec<f64>>,
    /// T by column. It takes effects of those columns to effects of the input's.
    pub to_input: Vec<f64>,
    /// The places of its columns among those of all components.
    pub places: Range<usize>,
}

/// Each random term's factor, and the components. The sample loses its codes and random slopes.
pub(super) fn components_of(
    terms: &[RandomTerm<'_>],
    sample: &mut Sample,
) -> Result<(Vec<Effect>, Vec<Component>), Status> {
    let (rows, mut codes, mut slopes) = (sample.rows(), sample.codes.drain(..), sample.random_slopes.drain(..));
    let (mut factors, mut components) = (Vec::new(), Vec::new());
    for (index, term) in terms.iter().enumerate() {
        let categories = codes.by_ref().take(term.codes.width()).map(|codes| Effect::new(&codes));
        let factor = categories.reduce(Effect::by).ok_or(Status::NotIdentified)?;
        let ones = term.intercept.then(|| (vec![1.0; rows], 0.0));
        let mut columns =
            ones.into_iter().chain(term.slopes.epsilons().into_iter().zip(&mut slopes).map(|(a, b)| (b, a)));
        let width = if term.is_correlated { term.width().max(1) } else { 1 };
        if factor.count() < 2 || factor.count() * width >= rows {
            return Err(Status::NotIdentified);
        }
        for first_in_term in (0..term.width()).step_by(width) {
            let own = columns.by_ref().take(width);
            let (columns, to_input) = orthogonalise(own, width, &sample.weights, factor.count())?;
            components.push(Component { term: index, first_in_term, columns, to_input, places: 0..0 });
        }
        factors.push(factor);
    }
    Ok((factors, components))
}

/// Modified Gram-Schmidt under the weights, on columns that each come with their relative rounding.
fn orthogonalise(
    given: impl Iterator<Item = (Vec<f64>, f64)>,
    width: usize,
    weights: &[f64],
    levels: usize,
) -> Result<(Vec<Vec<f64>>, Vec<f64>), Status> {
    let mean_product = |left: &[f64], right: &[f64]| {
        let sum = match weights {
            [] => crate::base::vectors::dot(left, right),
            _ => left.iter().zip(weights).zip(right).map(|((left, weight), right)| left * weight * right).sum(),
        };
        sum / levels as f64
    };
    let (mut columns, mut to_input) = (Vec::<Vec<f64>>::new(), vec![0.0; width * width]);
    for (index, (mut values, epsilon)) in given.enumerate() {
        let (earlier, own) = to_input.split_at_mut(index * width);
        // A power of two keeps the squares in range, and changes no digit.
        let unit = super::sums::unit_of(&values);
        values.iter_mut().for_each(|value| *value *= unit);
        own[index] = unit;
        let rounding = epsilon * mean_product(&values, &values).sqrt();
        for (column, combination) in columns.iter().zip(earlier.chunks_exact(width)) {
            let coordinate = mean_product(column, &values);
            add_multiple(&mut values, -coordinate, column);
            add_multiple(own, -coordinate, combination);
        }
        let length = mean_product(&values, &values).sqrt();
        if length <= negligible_length(rounding) || !length.is_normal() {
            return Err(Status::NotIdentified);
        }
        let reciprocal = length.recip();
        values.iter_mut().chain(&mut own[..width]).for_each(|value| *value *= reciprocal);
        columns.push(values);
    }
    Ok((columns, to_input))
}
