//! TMM: the trimmed mean of M-values (Robinson and Oshlack 2010). It scales each library so that most genes do not differ
//! between samples, even where a few take a large share of the reads.

use super::{
    super::orthonormal::{order_statistics, sort_key},
    counts::quantile,
};
use crate::base::parallel::spread;

/// The fractions of the genes that are trimmed at each end, by their log ratio M and by their mean log abundance A.
const TRIMMED_BY_RATIO: f64 = 0.3;
const TRIMMED_BY_ABUNDANCE: f64 = 0.05;

/// Each sample's total times its factor. The factors have a geometric mean of 1. `counts` has one gene after another.
pub(super) fn library_sizes(counts: &[f64], totals: &[f64]) -> Vec<f64> {
    let samples = totals.len();
    let of_sample = |sample: usize| counts[sample..].iter().step_by(samples).copied();
    // The reference is the sample whose upper quartile is nearest the mean or, if most of those are zero, the fullest.
    let quartiles = spread(0..samples).map(|sample| quantile(of_sample(sample), 0.75) / totals[sample]);
    let (mean, is_sparse) =
        (quartiles.iter().sum::<f64>() / samples as f64, quantile(quartiles.iter().copied(), 0.5) == 0.0);
    let badness = |sample: usize| match is_sparse {
        true => -of_sample(sample).map(f64::sqrt).sum::<f64>(),
        false => (quartiles[sample] - mean).abs(),
    };
    let best =
        (0..samples).map(|sample| (badness(sample), sample)).min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default().1;
    let reference = Vec::from_iter(of_sample(best).map(|count| Abundance::new(count, totals[best])));

    let log_factors = spread(0..samples).map(|sample| {
        let pairs = of_sample(sample).zip(&reference).filter(|(count, other)| *count > 0.0 && other.share > 0.0);
        trimmed_mean(pairs.map(|(count, other)| [Abundance::new(count, totals[sample]), *other]))
    });
    let mean = log_factors.iter().sum::<f64>() / samples as f64;
    totals.iter().zip(log_factors).map(|(total, log_factor)| total * (log_factor - mean).exp2()).collect()
}

/// A gene's share of one sample's reads.
#[derive(Clone, Copy)]
struct Abundance {
    share: f64,
    log_share: f64,
    /// Of its natural logarithm, for a binomial count, by the delta method.
    variance: f64,
}

impl Abundance {
    fn new(count: f64, total: f64) -> Self {
        Self { share: count / total, log_share: (count / total).log2(), variance: (total - count) / total / count }
    }
}

/// The mean log₂ ratio of the genes that are not trimmed, weighted by precision. It is zero if there are none.
fn trimmed_mean(pairs: impl Iterator<Item = [Abundance; 2]>) -> f64 {
    let figures = |[own, other]: [Abundance; 2]| {
        [(own.share / other.share).log2(), (own.log_share + other.log_share) / 2.0, own.variance + other.variance]
    };
    let genes = Vec::from_iter(pairs.map(figures));
    if genes.is_empty() {
        return 0.0;
    }
    let ratios = untrimmed(genes.iter().map(|gene| sort_key(gene[0])).collect(), TRIMMED_BY_RATIO);
    let abundances = untrimmed(genes.iter().map(|gene| sort_key(gene[1])).collect(), TRIMMED_BY_ABUNDANCE);
    let (mut sum, mut weight) = (0.0, 0.0);
    for &[ratio, abundance, variance] in &genes {
        let precision = if ratios.contains(&ratio) & abundances.contains(&abundance) { 1.0 / variance } else { 0.0 };
        (sum, weight) = (sum + precision * ratio, weight + precision);
    }
    Some(sum / weight).filter(|mean| mean.is_finite()).unwrap_or(0.0)
}

/// The range of the values that stay when a `fraction` is trimmed at each end. Equal values have their mean rank, and so
/// stay or go together.
fn untrimmed(mut keys: Vec<i64>, fraction: f64) -> std::ops::RangeInclusive<f64> {
    let (count, trimmed) = (keys.len(), (keys.len() as f64 * fraction) as usize);
    let mut end = |place: usize| {
        let value = order_statistics(&mut keys, place)[0];
        let ranks = keys.iter().map(|key| usize::from(*key < sort_key(value)) + usize::from(*key <= sort_key(value)));
        // Twice the mean rank of the values that equal it, counted from zero.
        (value, ranks.sum::<usize>() - 1)
    };
    let ((low, low_rank), (high, high_rank)) = (end(trimmed), end(count - 1 - trimmed));
    let low = if low_rank < 2 * trimmed { low.next_up() } else { low };
    low..=if high_rank > 2 * (count - 1 - trimmed) { high.next_down() } else { high }
}
