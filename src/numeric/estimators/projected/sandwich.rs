//! Robust errors between absorbed columns. By Frisch, Waugh and Lovell they are those of the model with dummies.

use nalgebra::DMatrix;

use super::{
    essential::Search,
    irls::LinearConvergence,
    regression::{Regression, combine},
    two_stages::TwoStages,
};
use crate::{
    base::vectors::{add_multiple, dot, length, vectorised},
    numeric::{
        batch::{MAX_TERMS, segments},
        fits::Status,
        inference::sandwich::{MAX_CR2_VALUES, Sandwich, Scheme, Scores, Sink, Variances, essential::Essential},
        linalg::{products::ColumnView, qr::orthogonalise, tolerances::NEGLIGIBLE_FRACTION},
        projection::{AbsorbedColumn, Effect, Projection, RowWeights, rank},
    },
};

/// Richardson's iteration for a bread is given up after so many steps.
const MAX_BREAD_STEPS: usize = 10_000;

/// What the sandwiches of a part's targets share.
pub(super) struct AbsorbedSandwich<'a> {
    pub scheme: &'a Scheme,
    projection: &'a Projection<'a>,
    stages: &'a TwoStages<'a>,
    /// 1 if the only effect is an intercept, which is then the first column of the basis.
    first: usize,
    /// The effects' degrees of freedom that the small-sample factor counts.
    counted: usize,
    /// For CR2, a basis of the effects that cross the clusters, or `None` if that is too large. Otherwise it is empty.
    crossing: Option<Vec<Vec<f64>>>,
    searches: Vec<Search<'a>>,
    /// What the searches found, and the basis in which they did. Targets mostly share theirs.
    essential: Option<(Vec<Vec<f64>>, Essential)>,
}

/// One target's fit.
#[derive(Clone, Copy)]
pub(super) struct TargetFit<'a> {
    pub regression: &'a Regression,
    pub target: &'a AbsorbedColumn,
}

impl<'a> AbsorbedSandwich<'a> {
    /// The unlisted effects have the rank `absorbed`. As in fixest, those that are nested in a cluster are not counted.
    pub fn new(
        scheme: &'a Scheme,
        projection: &'a Projection<'a>,
        stages: &'a TwoStages<'a>,
        [first, absorbed]: [usize; 2],
        searches: Vec<Search<'a>>,
    ) -> Self {
        let mut counted = absorbed;
        if let (Scheme::Clustered(ways), 1..) = (scheme, absorbed) {
            let is_crossed = |effect: &&Effect| !ways.iter().take(2).any(|way| effect.is_nested_in(&way.of_row));
            counted = rank(projection.effects.iter().filter(is_crossed)).clamp(1, absorbed);
        }
        let crossing = match scheme {
            Scheme::Cr2(clusters) => crossing_basis(projection, &clusters.of_row),
            _ => Some(Vec::new()),
        };
        Self { scheme, projection, stages, first, counted, crossing, searches, essential: None }
    }

    /// The robust variances, unless there are none. A residual up to `negligible` may be zero. `bread` is that of a
    /// [`WorkingProblem`](super::irls::WorkingProblem).
    pub fn variances(
        &mut self,
        fit: TargetFit<'_>,
        influence: DMatrix<f64>,
        negligible: f64,
        bread: Option<&[f64]>,
    ) -> Result<Option<Variances>, Status> {
        let (&Self { projection, stages, first, .. }, basis) = (&*self, &fit.regression.basis);
        let Some(crossing) = &self.crossing else { return Ok(None) };
        let mut sandwich = Sandwich::new(self.scheme, influence).partialling_out(self.counted).beside(crossing);
        let design = stages.design();
        let mut plain_feed = |sink: &mut Sink<'_>| feed((projection, stages, first), &design, fit, sink);

        let known = self.essential.take().filter(|(known_basis, _)| known_basis == basis);
        let (searches, mut seen) = (if known.is_some() { &mut [] } else { &mut self.searches[..] }, 0);
        plain_feed(&mut |scores, _| {
            vectorised(
                #[inline(always)]
                || {
                    for search in &mut *searches {
                        search.see(seen, scores, negligible);
                    }
                    if bread.is_none() {
                        sandwich.add(scores);
                    }
                },
            );
            seen += scores.residuals.len();
        });
        if let Some(bread) = bread {
            let adjusted = design.iter().map(|term| times_inverse_bread(term, bread, projection, (&design, basis)));
            let adjusted = adjusted.collect::<Result<Vec<_>, _>>()?;
            feed((projection, stages, first), &Vec::from_iter(&adjusted), fit, &mut |scores, _| sandwich.add(scores));
        }
        projection.progress.proceed().map_err(|_| Status::NotConverged)?;

        let Some(variances) = sandwich.finish() else { return Ok(None) };
        let (_, essential) = self.essential.insert(known.unwrap_or_else(|| (basis.clone(), Essential::default())));
        searches
            .iter()
            .try_for_each(|search| search.finish((stages, fit.regression, first), &mut plain_feed, essential))?;
        Ok(Some(variances.with(essential)))
    }
}

/// An orthonormal basis of the weighted dummies of the effects that cross the clusters, once the nested effects are
/// absorbed from them. The nested ones give each cluster's hat matrix only eigenvalues of 1, which CR2 leaves out.
fn crossing_basis(projection: &Projection<'_>, clusters: &[u32]) -> Option<Vec<Vec<f64>>> {
    let Projection { effects, weights, progress, is_reference, .. } = projection;
    let (nested, crossing): (Vec<_>, Vec<_>) =
        effects.iter().cloned().partition(|effect| effect.is_nested_in(clusters));
    let levels: usize = crossing.iter().map(Effect::count).sum();
    (levels <= MAX_TERMS && levels * weights.rows <= MAX_CR2_VALUES).then_some(())?;
    let within =
        Projection::new(&nested, RowWeights::new(weights.values.clone(), weights.rows), progress, *is_reference);
    let (roots, mut basis) = (Vec::from_iter((0..weights.rows).map(|row| weights.at(row).sqrt())), Vec::new());
    for (effect, level) in
        crossing.iter().flat_map(|effect| (0..effect.count() as u32).map(move |level| (effect, level)))
    {
        let mut dummy = AbsorbedColumn::new(effect.of_row.iter().map(|&own| f64::from(own == level)).collect(), 0.0);
        let whole = weights.length(&dummy.values);
        progress.proceed().ok().and(within.absorb(&mut dummy).ok())?;
        let mut values = Vec::from_iter(dummy.values.iter().zip(&roots).map(|(value, root)| value * dummy.unit * root));
        orthogonalise(&mut values, ColumnView::of(&basis));
        let left = length(&values);
        if left > NEGLIGIBLE_FRACTION * whole {
            values.iter_mut().for_each(|value| *value /= left);
            basis.push(values);
        }
    }
    Some(basis)
}

/// Hands `sink` the rows of `design` times the fit's basis, with their residuals. `None` if the batch is cancelled.
fn feed(
    (projection, stages, first): (&Projection<'_>, &TwoStages<'_>, usize),
    design: &[&AbsorbedColumn],
    TargetFit { regression, target }: TargetFit<'_>,
    sink: &mut Sink<'_>,
) -> Option<()> {
    let (weights, mut scores, mut roots) = (&projection.weights, Scores::default(), Vec::new());
    for rows in segments(0..weights.rows, 512) {
        projection.progress.proceed().ok()?;
        vectorised(
            #[inline(always)]
            || {
                let add = |sum: &mut [f64], sign: f64, columns: &[&AbsorbedColumn], factors: &[f64]| {
                    for (column, factor) in columns.iter().zip(factors).filter(|(_, factor)| factor.abs() > 0.0) {
                        add_multiple(sum, sign * factor, &column.values[rows.clone()]);
                    }
                };
                scores.basis.clear();
                scores.basis.resize(first * rows.len(), weights.total.sqrt().recip());
                scores.basis.resize((first + regression.basis.len()) * rows.len(), 0.0);
                for (column, factors) in scores.basis.chunks_exact_mut(rows.len()).skip(first).zip(&regression.basis) {
                    add(column, 1.0, design, factors);
                }
                target.values[rows.clone()].clone_into(&mut scores.residuals);
                add(&mut scores.residuals, -1.0, &stages.actual, &regression.slopes);
                roots.clear();
                roots.extend(weights.values.get(rows.clone()).into_iter().flatten().map(|weight| weight.sqrt()));
                for column in scores.basis.chunks_exact_mut(rows.len()).chain([&mut scores.residuals[..]]) {
                    column.iter_mut().zip(&roots).for_each(|(value, root)| *value *= root);
                }
            },
        );
        sink(&mut scores, &[]);
    }
    Some(())
}

/// What takes a term's place in the scores where the bread is XᵀW·diag(d)·X, with X the terms and the dummies.
///
/// That is the u in the span of X for which P(d·u) equals the term, with P the projection on that span. The d
/// may be zero or negative, so they cannot serve as weights. They are at most 1, so u ← u + term - P(d·u) converges.
fn times_inverse_bread(
    term: &AbsorbedColumn,
    factors: &[f64],
    projection: &Projection<'_>,
    (design, basis): (&[&AbsorbedColumn], &[Vec<f64>]),
) -> Result<AbsorbedColumn, Status> {
    let (mut solution, mut convergence) = (term.values.clone(), LinearConvergence::new(1e-12 * term.length));
    for _ in 0..MAX_BREAD_STEPS {
        let product: Vec<f64> = solution.iter().zip(factors).map(|(value, factor)| value * factor).collect();
        let mut absorbed = AbsorbedColumn::new(product, 0.0);
        projection.absorb(&mut absorbed)?;
        let gradient: Vec<f64> =
            design.iter().map(|column| projection.weights.product(&column.values, &absorbed.values)).collect();
        let mut slopes = vec![0.0; design.len()];
        basis.iter().for_each(|vector| add_multiple(&mut slopes, dot(vector, &gradient), vector));
        let mut step = term.values.clone();
        add_multiple(&mut step, -absorbed.unit, &combine(projection.fitted(&absorbed), 1.0, design, &slopes));
        add_multiple(&mut solution, 1.0, &step);
        if convergence.has_converged(projection.weights.length(&step), 1e-10 * term.length) {
            return Ok(AbsorbedColumn::derived(solution, term.length, term.rounding));
        }
    }
    Err(Status::NotConverged)
}
