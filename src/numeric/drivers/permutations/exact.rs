//! One group's tests in f64, which decide every comparison that the f32 kernels leave undecided.

use std::slice::ChunksExact;

use super::rows::{canonical_columns, items_per_task};
use crate::{
    base::{
        error::Result,
        parallel::spread,
        progress::Progress,
        vectors::{add_multiple, dot, vectorised},
    },
    numeric::{
        batch::Batch,
        device::permute::{Shuffle, Shuffles},
        fits::Fits,
        linalg::{
            products::{ColumnView, add_combination},
            qr::orthogonalise,
        },
    },
};

/// A shuffle counts if t² ≥ (1 − `TIE`)·t²_observed − `NEGLIGIBLE`, so statistics that agree to 9 digits of t are ties.
const TIE: f64 = 2e-9;

/// A |t| below 1e-9 is zero but for rounding, and ties with any other such.
const NEGLIGIBLE: f64 = 1e-18;

/// Multiplications between two checks for cancellation.
const PRODUCTS_PER_CANCEL_CHECK: usize = 1 << 20;

/// One target's test of one term.
pub(super) struct PermutationTest {
    /// Its index among the estimates of the batch's fits.
    pub estimate: usize,
    pub design: usize,
    pub target: usize,
    pub direction: usize,
    /// The least t² that counts as at least the observed one.
    pub threshold: f64,
}

/// The design of the targets that have the same usable rows.
pub(super) struct PatternDesign {
    /// The usable rows.
    pub rows: usize,
    /// For each of the group's rows its index among the usable ones, unless all are usable.
    pub places: Option<Vec<Option<u32>>>,
    /// Orthonormal columns that span the terms. The constant is left out, since residuals sum to
    /// zero under any shuffle.
    pub basis: Vec<f64>,
    /// For each tested term, the unit combination of the basis that the other terms do not explain.
    pub directions: Vec<BasisVector>,
    /// Each target's residuals, with the coordinates of the rest of it.
    targets: Vec<BasisVector>,
    pub df: f64,
}

/// A value for each usable row, and coordinates in the basis.
pub(super) struct BasisVector {
    pub values: Vec<f64>,
    pub coordinates: Vec<f64>,
}

pub(super) struct GroupTests {
    /// The rows that any target can use.
    pub rows: usize,
    pub designs: Vec<PatternDesign>,
    /// For each tested term, its tests.
    pub families: Vec<Vec<PermutationTest>>,
}

/// A target on the rows of its group.
struct Target {
    number: usize,
    missing: Vec<usize>,
    values: Vec<f64>,
}

impl GroupTests {
    /// `tested` are indices of a fit's coefficients.
    pub fn new(batch: &Batch<'_>, fits: &Fits, group: usize, tested: &[usize]) -> Result<Self> {
        let mut terms = canonical_columns(batch, group)?;
        let (rows, first) = (terms[0].len(), usize::from(batch.intercept));
        let target = |(number, values): (usize, Vec<f64>)| {
            let complete = values.iter().fold(true, |complete, value| complete & !value.is_nan());
            let missing = if complete { Vec::new() } else { (0..rows).filter(|&row| values[row].is_nan()).collect() };
            Target { number, missing, values }
        };
        let columns = terms.split_off(batch.terms.width()).into_iter().enumerate();
        let mut targets: Vec<Target> = spread(columns.filter(|(number, _)| fits.get(group, *number).sigma() > 0.0))
            .at_least(items_per_task(rows))
            .map(target);
        targets.sort_by(|a, b| a.missing.cmp(&b.missing));

        let identity = Shuffles::identity(rows);
        let design = |targets: &mut [Target]| {
            let estimates = fits.get(group, targets[0].number).estimates();
            let kept: Vec<usize> = (0..terms.len()).filter(|term| !estimates[first + term].is_nan()).collect();
            let position =
                |(family, place): (usize, &usize)| Some((family, kept.binary_search(&(place - first)).ok()?));
            let (families, positions): (Vec<usize>, Vec<usize>) =
                tested.iter().enumerate().filter_map(position).unzip();
            if positions.is_empty() {
                return Ok(None);
            }
            let design = PatternDesign::new(batch, kept.iter().map(|&term| &terms[term][..]), &positions, targets)?;
            let test = |evaluator: &mut ExactEvaluator<'_>, index: usize| {
                let (direction, target) = (index / targets.len(), index % targets.len());
                let family = families[direction];
                let estimate = (group * fits.targets() + targets[target].number) * estimates.len() + tested[family];
                let test = PermutationTest { estimate, design: 0, target, direction, threshold: 0.0 };
                let threshold = evaluator.statistic(&design, &test, identity.get(0))? * (1.0 - TIE) - NEGLIGIBLE;
                Ok((family, PermutationTest { threshold, ..test }))
            };
            let indices = spread(0..families.len() * targets.len()).at_least(items_per_task(design.basis.len()));
            let tests = indices.try_map_with(|| ExactEvaluator::new(&batch.progress), test)?;
            Ok(Some((design, tests)))
        };
        let alike = targets.chunk_by_mut(|a, b| a.missing == b.missing);
        let made = spread(alike).at_least(items_per_task(8 * rows * terms.len())).try_map(design);

        let (mut designs, mut families) = (Vec::new(), tested.iter().map(|_| Vec::new()).collect::<Vec<_>>());
        for (design, tests) in made?.into_iter().flatten() {
            tests
                .into_iter()
                .for_each(|(family, test)| families[family].push(PermutationTest { design: designs.len(), ..test }));
            designs.push(design);
        }
        families.retain(|family| !family.is_empty());
        Ok(Self { rows, designs, families })
    }
}

/// Drops a column's missing rows, and replaces it with its residuals on `basis`.
#[inline(always)]
fn residuals(mut values: Vec<f64>, missing: &[usize], intercept: bool, basis: &[f64]) -> BasisVector {
    if !missing.is_empty() {
        missing.iter().for_each(|&row| values[row] = f64::NAN);
        values.retain(|value| !value.is_nan());
    }
    // No statistic depends on a column's scale or, with an intercept, on its centre. The scale is a
    // power of two, in two factors that are each in range.
    let largest = values.iter().map(|value| value.abs().to_bits()).max().unwrap_or_default();
    let exponent = libm::frexp(f64::from_bits(largest)).1;
    let (one, other) = (libm::ldexp(1.0, -exponent / 2), libm::ldexp(1.0, exponent / 2 - exponent));
    values.iter_mut().for_each(|value| *value = *value * one * other);
    for _ in 0..2 * usize::from(intercept) {
        let (eights, rest) = values.as_chunks::<8>();
        let sums = eights.iter().fold([0.0; 8], |sums, eight| std::array::from_fn(|at| sums[at] + eight[at]));
        let mean = sums.iter().chain(rest).sum::<f64>() / values.len() as f64;
        values.iter_mut().for_each(|value| *value -= mean);
    }
    let basis = ColumnView::contiguous(basis, values.len(), basis.len() / values.len());
    let coordinates = orthogonalise(&mut values, basis);
    BasisVector { values, coordinates }
}

impl PatternDesign {
    /// `tested` are positions in `terms`. The targets give up their values.
    fn new<'a>(
        batch: &Batch<'_>,
        terms: impl ExactSizeIterator<Item = &'a [f64]>,
        tested: &[usize],
        targets: &mut [Target],
    ) -> Result<Self> {
        let (missing, all) = (std::mem::take(&mut targets[0].missing), targets[0].values.len());
        let (rows, rank, progress) = (all - missing.len(), terms.len(), &batch.progress);
        let mut next = 0..;
        let places = (rows < all)
            .then(|| targets[0].values.iter().map(|value| if value.is_nan() { None } else { next.next() }).collect());
        let residuals = |values, basis: &[f64]| {
            progress.proceed()?;
            Ok(vectorised(
                #[inline(always)]
                || residuals(values, &missing, batch.intercept, basis),
            ))
        };

        // Q, and for each column of R the entries above the diagonal and the one on it.
        let (mut basis, mut triangle) = (Vec::with_capacity(rows * rank), Vec::new());
        for term in terms {
            let BasisVector { values, coordinates } = residuals(term.to_vec(), &basis)?;
            let length = dot(&values, &values).sqrt();
            basis.extend(values.iter().map(|value| value / length));
            triangle.push((coordinates, length));
        }
        let direction = |&position: &usize| {
            let mut coordinates = Vec::with_capacity(rank);
            for (at, (above, diagonal)) in triangle.iter().enumerate() {
                coordinates.push((f64::from(at == position) - dot(above, &coordinates)) / diagonal);
            }
            let length = dot(&coordinates, &coordinates).sqrt();
            coordinates.iter_mut().for_each(|coordinate| *coordinate /= length);
            let mut values = vec![0.0; rows];
            add_combination(&mut values, 1.0, ColumnView::contiguous(&basis, rows, rank), &coordinates);
            progress.proceed().map(|()| BasisVector { values, coordinates })
        };
        let target = |target: &mut Target| residuals(std::mem::take(&mut target.values), &basis);
        Ok(Self {
            rows,
            places,
            df: (rows - rank - usize::from(batch.intercept)) as f64,
            directions: spread(tested).at_least(items_per_task(basis.len())).try_map(direction)?,
            targets: spread(targets).at_least(items_per_task(basis.len())).try_map(target)?,
            basis,
        })
    }

    /// The columns of the basis.
    #[inline(always)]
    pub fn axes(&self) -> ChunksExact<'_, f64> {
        self.basis.chunks_exact(self.rows)
    }

    /// Writes the residuals of the model without the test's term.
    #[inline(always)]
    pub fn reduced_residuals(&self, test: &PermutationTest, out: &mut Vec<f64>) {
        let (target, direction) = (&self.targets[test.target], &self.directions[test.direction]);
        out.clone_from(&target.values);
        add_multiple(out, dot(&target.coordinates, &direction.coordinates), &direction.values);
    }
}

/// One thread's workspace for computing statistics in f64.
pub(super) struct ExactEvaluator<'a> {
    progress: &'a Progress,
    /// Multiplications until the next check for cancellation.
    until_cancel_check: usize,
    residuals: Vec<f64>,
    shuffled: Vec<f64>,
}

impl<'a> ExactEvaluator<'a> {
    pub fn new(progress: &'a Progress) -> Self {
        Self { progress, until_cancel_check: 0, residuals: Vec::new(), shuffled: Vec::new() }
    }

    /// The test's t² under a shuffle of its group's rows, unless the job was cancelled.
    pub fn statistic(&mut self, design: &PatternDesign, test: &PermutationTest, shuffle: Shuffle<'_>) -> Result<f64> {
        self.until_cancel_check = match self.until_cancel_check.checked_sub(design.basis.len()) {
            Some(until_cancel_check) => until_cancel_check,
            None => self.progress.proceed().map(|()| PRODUCTS_PER_CANCEL_CHECK)?,
        };
        let Self { residuals, shuffled, .. } = self;
        Ok(vectorised(
            #[inline(always)]
            || {
                design.reduced_residuals(test, residuals);
                shuffled.resize(design.rows, 0.0);
                match &design.places {
                    None => {
                        shuffled.iter_mut().enumerate().for_each(|(row, out)| *out = residuals[shuffle.source(row)])
                    }
                    Some(places) => {
                        for (out, row) in
                            shuffled.iter_mut().zip((0..places.len()).filter(|&row| places[row].is_some()))
                        {
                            let source = shuffle.usable_source(row, |row| places[row].is_none());
                            *out = residuals[places[source].unwrap_or_default() as usize];
                        }
                    }
                }
                let along = dot(&design.directions[test.direction].values, shuffled);
                for axis in design.axes() {
                    let part = dot(axis, shuffled);
                    add_multiple(shuffled, -part, axis);
                }
                along * along * design.df / dot(shuffled, shuffled).max(f64::MIN_POSITIVE)
            },
        ))
    }
}
