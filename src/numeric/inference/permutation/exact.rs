//! One group's tests in f64: the standard by which every doubtful comparison is settled.

use nalgebra::DMatrix;

use crate::{
    base::vectors::{add_multiple, dot, vectorised},
    numeric::{
        batch::{Batch, Reader, segments},
        fits::Fits,
    },
};

/// Statistics this close count as equal: 9 digits of t.
const TIE: f64 = 2e-9;

/// A |t| below 1e-9 is zero but for rounding, and ties with any other such.
const NEGLIGIBLE: f64 = 1e-18;

/// One target's test of one term.
pub(super) struct Test {
    /// Its index among the estimates of the batch's fits.
    pub estimate: usize,
    pub model: usize,
    pub target: usize,
    pub direction: usize,
    /// The least t² that counts as at least the observed one.
    pub threshold: f64,
}

/// The design of the targets that have the same usable rows.
pub(super) struct Model {
    /// For each of the group's rows its index among the usable ones, unless all are usable.
    places: Option<Vec<Option<u32>>>,
    /// Orthonormal columns that span the terms. The constant is left out, since residuals sum to
    /// zero under any shuffle.
    pub basis: DMatrix<f64>,
    /// For each tested term, the unit combination of the basis that the other terms do not explain.
    pub directions: Vec<Direction>,
    /// For each target: its residuals, and its coordinates in the basis.
    targets: Vec<(Vec<f64>, Vec<f64>)>,
    pub df: f64,
}

pub(super) struct Direction {
    pub coordinates: Vec<f64>,
    values: Vec<f64>,
}

pub(super) struct Group {
    /// The rows that any target can use.
    pub rows: usize,
    pub models: Vec<Model>,
    /// For each tested term, its tests.
    pub families: Vec<Vec<Test>>,
}

impl Group {
    /// `tested` are places among a fit's coefficients.
    pub fn new(batch: &Batch<'_>, fits: &Fits, group: usize, tested: &[usize]) -> Self {
        let (columns, terms) = (canonical_columns(batch, group), batch.terms.width());
        let rows = columns.nrows();
        let mut targets: Vec<usize> =
            (0..fits.targets()).filter(|&target| fits.get(group, target).sigma() > 0.0).collect();
        let missing = |target: &usize| -> Vec<usize> {
            (0..rows).filter(|&row| !columns[(row, terms + target)].is_finite()).collect()
        };
        targets.sort_by_cached_key(missing);

        let (mut models, mut families) = (Vec::new(), tested.iter().map(|_| Vec::new()).collect::<Vec<_>>());
        let first = usize::from(batch.intercept);
        for targets in targets.chunk_by(|a, b| missing(a) == missing(b)) {
            let estimates = fits.get(group, targets[0]).estimates();
            let kept: Vec<usize> = (0..terms).filter(|term| !estimates[first + term].is_nan()).collect();
            let present = tested
                .iter()
                .enumerate()
                .filter_map(|(family, place)| Some((family, kept.binary_search(&(place - first)).ok()?)));
            let (own_families, positions): (Vec<usize>, Vec<usize>) = present.unzip();
            if positions.is_empty() {
                continue;
            }
            let model =
                Model::new(&columns, batch.intercept, &kept, &positions, targets.iter().map(|target| terms + target));
            let (identity, mut scratch) = ((0..rows as u32).collect::<Vec<_>>(), Vec::new());
            for (direction, &family) in own_families.iter().enumerate() {
                for (target, &own) in targets.iter().enumerate() {
                    let estimate = (group * fits.targets() + own) * estimates.len() + tested[family];
                    let mut test = Test { estimate, model: models.len(), target, direction, threshold: 0.0 };
                    test.threshold = model.statistic(&test, &identity, &mut scratch) * (1.0 - TIE) - NEGLIGIBLE;
                    families[family].push(test);
                }
            }
            models.push(model);
        }
        families.retain(|family| !family.is_empty());
        Self { rows, models, families }
    }

    /// The test's t² under a shuffle of the group's rows.
    pub fn statistic(&self, test: &Test, shuffle: &[u32], scratch: &mut Vec<f64>) -> f64 {
        self.models[test.model].statistic(test, shuffle, scratch)
    }
}

/// The terms and targets on the rows that any target can use, sorted by value so that their order
/// in the input cannot matter.
fn canonical_columns(batch: &Batch<'_>, group: usize) -> DMatrix<f64> {
    let (all, terms, targets) = (batch.rows_of(group), batch.terms.width(), batch.targets.width());
    let mut columns = DMatrix::zeros(all.len(), terms + targets);
    for some in segments(0..targets, 256) {
        let mut reader = Reader::new(batch, some.clone());
        for rows in segments(all.clone(), 512) {
            reader.load(rows.clone());
            let sources = (0..terms).map(|term| (term, reader.term(term, rows.start)));
            for (column, values) in
                sources.chain(some.clone().map(|target| (terms + target, reader.target(target, rows.start))))
            {
                let out = &mut columns.as_mut_slice()[column * all.len() + rows.start - all.start..][..rows.len()];
                out.iter_mut()
                    .zip(values)
                    .for_each(|(out, &value)| *out = if value.is_finite() { value + 0.0 } else { f64::NAN });
            }
        }
    }
    let finite = |row: usize| {
        let columns = &columns;
        move |column: usize| columns[(row, column)].is_finite()
    };
    let mut order: Vec<usize> = (0..all.len())
        .filter(|&row| (0..terms).all(finite(row)) && (terms..terms + targets).any(finite(row)))
        .collect();
    order.sort_unstable_by(|&a, &b| {
        let mut orders = columns.column_iter().map(|column| column[a].total_cmp(&column[b]));
        orders.find(|order| order.is_ne()).unwrap_or(std::cmp::Ordering::Equal)
    });
    columns.select_rows(&order)
}

impl Model {
    /// `tested` are positions in `kept`, and all other numbers are columns of `columns`.
    fn new(
        columns: &DMatrix<f64>,
        intercept: bool,
        kept: &[usize],
        tested: &[usize],
        targets: impl Iterator<Item = usize> + Clone,
    ) -> Self {
        let witness = targets.clone().next().unwrap_or_default();
        let usable: Vec<usize> = (0..columns.nrows()).filter(|&row| columns[(row, witness)].is_finite()).collect();
        let places = (usable.len() < columns.nrows())
            .then(|| (0..columns.nrows()).map(|row| usable.binary_search(&row).ok().map(|at| at as u32)).collect());
        // No statistic depends on a column's scale or, with an intercept, on its centre.
        let prepared = |column: usize| {
            let mut values: Vec<f64> = usable.iter().map(|&row| columns[(row, column)]).collect();
            let exponent = libm::frexp(values.iter().fold(0.0, |largest, value| value.abs().max(largest))).1;
            values.iter_mut().for_each(|value| *value = libm::ldexp(*value, -exponent));
            for _ in 0..2 * usize::from(intercept) {
                let mean = values.iter().sum::<f64>() / values.len() as f64;
                values.iter_mut().for_each(|value| *value -= mean);
            }
            values
        };
        let (basis, triangle) =
            DMatrix::from_iterator(usable.len(), kept.len(), kept.iter().flat_map(|&term| prepared(term)))
                .qr()
                .unpack();
        let direction = |&position: &usize| {
            let mut coordinates = nalgebra::DVector::from_fn(kept.len(), |at, _| f64::from(at == position));
            triangle.tr_solve_upper_triangular_mut(&mut coordinates);
            coordinates.normalize_mut();
            Direction { values: (&basis * &coordinates).data.into(), coordinates: coordinates.data.into() }
        };
        let target = |column: usize| {
            let (mut residuals, mut coordinates) = (prepared(column), vec![0.0; kept.len()]);
            // Twice, so that the residuals of a close fit are orthogonal to their own precision.
            for _ in 0..2 {
                for (coordinate, axis) in coordinates.iter_mut().zip(basis.as_slice().chunks_exact(usable.len())) {
                    let along = dot(axis, &residuals);
                    add_multiple(&mut residuals, -along, axis);
                    *coordinate += along;
                }
            }
            (residuals, coordinates)
        };
        let (directions, targets) = (tested.iter().map(direction).collect(), targets.map(target).collect());
        Self { places, df: (usable.len() - kept.len() - usize::from(intercept)) as f64, basis, directions, targets }
    }

    pub fn has_gaps(&self) -> bool {
        self.places.is_some()
    }

    /// Writes the residuals of the model without the test's term.
    #[inline(always)]
    pub fn reduced_residuals(&self, test: &Test, out: &mut Vec<f64>) {
        let ((residuals, coordinates), direction) = (&self.targets[test.target], &self.directions[test.direction]);
        out.clone_from(residuals);
        add_multiple(out, dot(coordinates, &direction.coordinates), &direction.values);
    }

    fn statistic(&self, test: &Test, shuffle: &[u32], scratch: &mut Vec<f64>) -> f64 {
        vectorised(
            #[inline(always)]
            || {
                self.reduced_residuals(test, scratch);
                let rows = scratch.len();
                scratch.resize(2 * rows, 0.0);
                let (residuals, shuffled) = scratch.split_at_mut(rows);
                match &self.places {
                    None => shuffled.iter_mut().zip(shuffle).for_each(|(out, &row)| *out = residuals[row as usize]),
                    // Following the shuffle on past rows that this target misses gives a uniform
                    // shuffle of its own rows, which mostly agrees with the other targets'.
                    Some(places) => {
                        let sources = shuffle
                            .iter()
                            .zip(places)
                            .filter(|(_, place)| place.is_some())
                            .map(|(&row, _)| row as usize);
                        for (out, mut row) in shuffled.iter_mut().zip(sources) {
                            *out = loop {
                                match places[row] {
                                    Some(place) => break residuals[place as usize],
                                    None => row = shuffle[row] as usize,
                                }
                            };
                        }
                    }
                }
                let along = dot(&self.directions[test.direction].values, shuffled);
                for axis in self.basis.as_slice().chunks_exact(rows) {
                    let part = dot(axis, shuffled);
                    add_multiple(shuffled, -part, axis);
                }
                along * along * self.df / dot(shuffled, shuffled).max(f64::MIN_POSITIVE)
            },
        )
    }
}
