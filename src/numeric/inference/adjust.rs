//! p-values that allow for the other tests in their family, as R's `p.adjust` gives them.

use rayon::prelude::*;

use crate::base::gamma::digamma;

/// How p-values are adjusted for the number of tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Adjust {
    /// Benjamini and Hochberg's false discovery rate
    #[cfg_attr(feature = "cli", value(alias = "BH", alias = "fdr"))]
    #[serde(alias = "BH", alias = "fdr")]
    Bh,
    /// Benjamini and Yekutieli's, which holds under any dependence
    #[cfg_attr(feature = "cli", value(alias = "BY"))]
    #[serde(alias = "BY")]
    By,
    /// Holm's chance of any false discovery
    Holm,
    /// The same, by the plain product with the number of tests
    Bonferroni,
}

impl Adjust {
    /// Adjusts the smallest p-values of a family of so many `tests`. None may be NaN.
    pub(crate) fn apply(self, p_values: &mut [f64], tests: usize) {
        let tests = tests as f64;
        if self == Self::Bonferroni {
            return p_values.iter_mut().for_each(|p| *p = (*p * tests).min(1.0));
        }
        // The bits of numbers from zero up sort as they do.
        let mut sorted: Vec<(u64, usize)> = p_values.iter().map(|p| p.abs().to_bits()).zip(0..).collect();
        sorted.par_sort_unstable_by_key(|&(bits, _)| bits);
        let ranked = sorted.iter().enumerate().map(|(rank, &(bits, index))| (rank as f64, f64::from_bits(bits), index));
        if self == Self::Holm {
            let mut running_max = 0.0_f64;
            for (rank, p, index) in ranked {
                running_max = running_max.max((tests - rank) * p).min(1.0);
                p_values[index] = running_max;
            }
            return;
        }
        let harmonic = if self == Self::By { digamma(tests + 1.0) - digamma(1.0) } else { 1.0 };
        let mut running_min = 1.0_f64;
        for (rank, p, index) in ranked.rev() {
            running_min = running_min.min(harmonic * tests / (rank + 1.0) * p);
            p_values[index] = running_min;
        }
    }
}
