//! A Cholesky factor of a graph's Laplacian: exact for a small graph, and else Kyng and Sachdeva's (2016) approximation.
//!
//! A *star* is a vertex with its edges. Eliminating the vertex joins all its neighbours.
//! The approximation joins them by a random tree with the same
//! expected weights, so the graph never grows and never falls apart. Trees and chains stay exact. Nothing is
//! subtracted in either, so weak links keep their digits. The last vertex of each connected part is held at zero.

use std::{cmp::Reverse, collections::BinaryHeap};

use crate::base::vectors::{add_multiple, scattered};

/// A neighbour, and the weight of the edge to it.
type Edge = (u32, f64);

/// The most vertices of an exact factor, and the most products that it may take for each edge of the graph.
const MAX_EXACT_VERTICES: usize = 1024;
const PRODUCTS_PER_EDGE: usize = 48;

#[derive(Default)]
pub(super) struct Laplacian {
    /// In the order of elimination: a vertex, the reciprocal of its weight, and where its `multipliers` end.
    pivots: Vec<(u32, f64, usize)>,
    multipliers: Vec<Edge>,
}

/// Adds up the edges that lead to the same vertex. `places` has room for each vertex, and may hold anything.
fn merge(incident: impl Iterator<Item = Edge>, places: &mut [u32], star: &mut Vec<Edge>) {
    star.clear();
    for (vertex, weight) in incident {
        let place = &mut places[vertex as usize];
        match star.get_mut(*place as usize).filter(|known| known.0 == vertex) {
            Some(known) => known.1 += weight,
            None => {
                *place = star.len() as u32;
                star.push((vertex, weight));
            }
        }
    }
}

impl Laplacian {
    /// Whether the factor is exact, where the stars have so many edges.
    pub fn is_cheap(vertices: usize, stars: impl Iterator<Item = usize>) -> bool {
        let add = |(incident, pairs), own: usize| (incident + own, pairs + own.min(vertices).pow(2) / 2);
        let (incident, pairs) = stars.fold((0, 0), add);
        vertices <= MAX_EXACT_VERTICES && pairs + vertices.pow(3) / 16 <= PRODUCTS_PER_EDGE * incident + 4096
    }

    /// Of the graph that is left when the centres of these stars have been eliminated.
    pub fn new<Star: ExactSizeIterator<Item = Edge>>(
        vertices: usize,
        stars: impl Iterator<Item = Star> + Clone,
    ) -> Self {
        let (mut places, mut star) = (vec![0; vertices], Vec::new());
        if !Self::is_cheap(vertices, stars.clone().map(|star| star.len())) {
            let mut graph =
                Graph { edges: vec![Vec::new(); vertices], degrees: vec![0; vertices], draws: 0, tails: Vec::new() };
            for incident in stars {
                merge(incident, &mut places, &mut star);
                graph.join(&mut star);
            }
            return graph.factor(&mut places);
        }
        let mut edges = vec![0.0; vertices * vertices];
        for incident in stars {
            merge(incident, &mut places, &mut star);
            let scale = 1.0 / star.iter().map(|edge| edge.1).sum::<f64>();
            for (at, &(vertex, weight)) in star.iter().enumerate() {
                let (row, weight) = (&mut edges[vertex as usize * vertices..][..vertices], weight * scale);
                star[..at].iter().for_each(|&(other, theirs)| row[other as usize] += weight * theirs);
            }
        }
        Self::exact(vertices, edges)
    }

    /// Each edge's weight is split between its two places in the square `edges`.
    fn exact(vertices: usize, mut edges: Vec<f64>) -> Self {
        for (i, j) in (0..vertices).flat_map(|i| (i + 1..vertices).map(move |j| (i, j))) {
            edges[i * vertices + j] += edges[j * vertices + i];
        }
        let (mut factor, mut star) = (Self::default(), Vec::new());
        for vertex in 0..vertices {
            let (own, later) = edges[vertex * vertices..].split_at_mut(vertices);
            star.clear();
            star.extend((0..).zip(own.iter().copied()).skip(vertex + 1).filter(|edge| edge.1 > 0.0));
            let scale = factor.push(vertex as u32, &star);
            for &(other, weight) in &star {
                let (next, row) =
                    (other as usize + 1, &mut later[(other as usize - vertex - 1) * vertices..][..vertices]);
                add_multiple(&mut row[next..], weight * scale, &own[next..]);
            }
        }
        factor
    }

    /// Adds the next pivot, and returns the reciprocal of its weight.
    fn push(&mut self, vertex: u32, star: &[Edge]) -> f64 {
        let scale = if star.is_empty() { 0.0 } else { 1.0 / star.iter().map(|edge| edge.1).sum::<f64>() };
        self.multipliers.extend(star.iter().map(|&(other, weight)| (other, weight * scale)));
        self.pivots.push((vertex, scale, self.multipliers.len()));
        scale
    }

    /// Solves L·x = `values` in place, by forward and back substitution.
    pub fn solve(&self, values: &mut [f64]) {
        let multipliers = |pivot: usize| {
            &self.multipliers[pivot.checked_sub(1).map_or(0, |last| self.pivots[last].2)..self.pivots[pivot].2]
        };
        for (pivot, &(vertex, ..)) in self.pivots.iter().enumerate() {
            let flow = values[vertex as usize];
            multipliers(pivot).iter().for_each(|&(other, scale)| values[other as usize] += scale * flow);
        }
        for (pivot, &(vertex, scale, _)) in self.pivots.iter().enumerate().rev() {
            let around: f64 = multipliers(pivot).iter().map(|&(other, scale)| scale * values[other as usize]).sum();
            values[vertex as usize] = scale * values[vertex as usize] + around;
        }
    }
}

/// A sparse graph during its elimination.
struct Graph {
    /// Both ways, with repeats, and with those to vertices that are gone.
    edges: Vec<Vec<Edge>>,
    /// The edges to vertices that are left, or [`GONE`].
    degrees: Vec<u32>,
    draws: usize,
    /// For each edge of a star, the weight of all from it on.
    tails: Vec<f64>,
}

const GONE: u32 = u32::MAX;

impl Graph {
    fn link(&mut self, first: u32, second: u32, weight: f64) {
        for (from, to) in [(first, second), (second, first)].into_iter().filter(|_| weight > 0.0) {
            self.edges[from as usize].push((to, weight));
            self.degrees[from as usize] += 1;
        }
    }

    /// Joins each of a star's ends to one with a heavier edge, or all of three to each other.
    fn join(&mut self, star: &mut [Edge]) {
        let total: f64 = star.iter().map(|edge| edge.1).sum();
        if star.len() <= 3 {
            for (i, j) in [(0, 1), (0, 2), (1, 2)].into_iter().filter(|&(_, j)| j < star.len()) {
                self.link(star[i].0, star[j].0, star[i].1 / total * star[j].1);
            }
            return;
        }
        star.sort_unstable_by(|a, b| a.1.total_cmp(&b.1));
        self.tails.clear();
        self.tails.extend(star.iter().map(|edge| edge.1));
        (1..star.len()).rev().for_each(|at| self.tails[at - 1] += self.tails[at]);
        for at in 1..star.len() {
            self.draws += 1;
            let (rest, (vertex, weight)) = (self.tails[at], star[at - 1]);
            let drawn = rest * scattered(self.draws);
            let other = at + self.tails[at + 1..].partition_point(|&tail| tail > drawn);
            self.link(vertex, star[other].0, rest / total * weight);
        }
    }

    /// Eliminates all vertices, those with the fewest edges first.
    fn factor(mut self, places: &mut [u32]) -> Laplacian {
        let (mut factor, mut star) = (Laplacian::default(), Vec::new());
        let mut waiting: BinaryHeap<_> = self.degrees.iter().copied().zip(0_u32..).map(Reverse).collect();
        // The degree under which each vertex waits.
        let mut listed = self.degrees.clone();
        while let Some(Reverse((degree, vertex))) = waiting.pop() {
            let own = self.degrees[vertex as usize];
            if own == GONE || degree != listed[vertex as usize] {
                continue;
            } else if own > degree {
                listed[vertex as usize] = own;
                waiting.push(Reverse((own, vertex)));
                continue;
            }
            self.degrees[vertex as usize] = GONE;
            let is_left = |&(other, _): &Edge| {
                let degree = &mut self.degrees[other as usize];
                *degree -= u32::from(*degree != GONE);
                *degree != GONE
            };
            merge(std::mem::take(&mut self.edges[vertex as usize]).into_iter().filter(is_left), places, &mut star);
            factor.push(vertex, &star);
            self.join(&mut star);
            for &(other, _) in &star {
                let (degree, listed) = (self.degrees[other as usize], &mut listed[other as usize]);
                if degree < *listed - *listed / 4 {
                    *listed = degree;
                    waiting.push(Reverse((degree, other)));
                }
            }
        }
        factor
    }
}
