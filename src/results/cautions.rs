//! The lines of a summary that say when tests are unsafe or a penalty is at an end of its grid, and what to do.

use crate::{
    base::{
        message::{Interface, Message, choice, message, opt},
        text::with_noun,
    },
    numeric::fits::Caution,
};

/// A caution is given if it holds for one in so many fits. Fewer are flagged by chance in well-behaved data.
const MIN_ONE_IN: usize = 100;

/// How many fits have each caution.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cautions {
    pub fits: [usize; Caution::ALL.len()],
    /// For each, whether the count was estimated from a sample of the fits.
    pub is_estimated: [bool; Caution::ALL.len()],
}

impl Cautions {
    pub fn absorb(&mut self, other: Self) {
        self.fits.iter_mut().zip(other.fits).for_each(|(own, other)| *own += other);
        self.is_estimated.iter_mut().zip(other.is_estimated).for_each(|(own, other)| *own |= other);
    }

    /// A line for each caution that holds for enough of so many `fitted`.
    pub fn lines(self, fitted: usize, interface: Interface) -> impl Iterator<Item = String> {
        let [weakest, strongest] =
            [Caution::WeakestPenalty, Caution::StrongestPenalty].map(|end| self.fits[end as usize]);
        let ends = (weakest + strongest > 0).then(|| {
            format!(
                "a penalty is at an end of its grid: {} chose the weakest and {strongest} the strongest, so the best may lie beyond",
                with_noun(weakest, "fit")
            )
        });
        let unsafe_tests = Caution::ALL.into_iter().filter_map(move |caution| {
            let count = Some(self.fits[caution as usize]).filter(|count| *count > 0 && count * MIN_ONE_IN >= fitted)?;
            let ((cause, remedy), about) =
                (advice(caution)?, if self.is_estimated[caution as usize] { "about " } else { "" });
            Some(format!(
                "{cause}: the tests of {about}{} are unsafe; {}",
                with_noun(count, "fit"),
                remedy.text(interface)
            ))
        });
        unsafe_tests.chain(ends)
    }
}

/// Why tests are unsafe, and the remedy.
fn advice(caution: Caution) -> Option<(&'static str, Message)> {
    Some(match caution {
        Caution::None | Caution::WeakestPenalty | Caution::StrongestPenalty => return None,
        Caution::Overdispersion => (
            "the dispersion is far above 1",
            message!(
                "use {} or quasibinomial, with {} if rows share a unit",
                choice("family", "quasipoisson"),
                opt("cluster")
            ),
        ),
        Caution::ThetaFromFewRows => (
            "a negative binomial's theta comes from few rows",
            message!("use {} for sequencing counts, and otherwise {}", opt("voom"), choice("family", "quasipoisson")),
        ),
        Caution::FewEffectiveUnits => (
            "a robust error rests on a handful of rows or clusters",
            message!(
                "use CR2, which is least squares with {} and {} (for rows, on a column that numbers them)",
                choice("se", "hc2"),
                opt("cluster")
            ),
        ),
        Caution::Autocorrelation => {
            ("the residuals are strongly autocorrelated", message!("use {}", choice("se", "ar1")))
        }
        Caution::RawCounts => ("the moderated targets look like raw counts", message!("use {}", opt("voom"))),
        Caution::ConstantTarget => (
            "constant targets distort the prior of moderated errors",
            message!("leave those targets out, as {} does for counts", opt("voom")),
        ),
    })
}
