//! A Cholesky factor of a graph's Laplacian: exact for a small graph, and else Kyng and Sachdeva's approximation.
//!
//! Eliminating a vertex joins all its neighbours. The approximation joins them by a random tree with the same
//! expected weights, so the graph never grows and never falls apart. Trees and chains stay exact. Nothing is
//! subtracted in either, so weak links keep their digits. The last vertex of each connected part is held at zero.

use std::{cmp::Reverse, collections::BinaryHeap};

use crate::base::vectors::{add_multiple, scattered};

/// A neighbour, and the weight of the edge to it.
type Spoke = (u32, f64);

/// The most vertices of an exact factor, and the most products that it may take for each spoke of the graph.
const MOST_EXACT: usize = 1024;
const PRODUCTS_PER_SPOKE: usize = 48;

#[derive(Default)]
pub(super) struct Laplacian {
    /// In the order of elimination: a vertex, the reciprocal of its weight, and where its `shares` end.
    pivots: Vec<(u32, f64, usize)>,
    shares: Vec<Spoke>,
}

/// Adds up the spokes that lead to the same vertex. `places` has room for each vertex, and may hold anything.
fn merge(spokes: impl Iterator<Item = Spoke>, places: &mut [u32], star: &mut Vec<Spoke>) {
    star.clear();
    for (vertex, weight) in spokes {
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
    /// Whether the factor is exact, where the stars have so many spokes.
    pub fn is_cheap(vertices: usize, stars: impl Iterator<Item = usize>) -> bool {
        let add = |(spokes, pairs), own: usize| (spokes + own, pairs + own.min(vertices).pow(2) / 2);
        let (spokes, pairs) = stars.fold((0, 0), add);
        vertices <= MOST_EXACT && pairs + vertices.pow(3) / 16 <= PRODUCTS_PER_SPOKE * spokes + 4096
    }

    /// Of the graph that is left when the centres of these stars have been eliminated.
    pub fn new<Star: ExactSizeIterator<Item = Spoke>>(
        vertices: usize,
        stars: impl Iterator<Item = Star> + Clone,
    ) -> Self {
        let (mut places, mut star) = (vec![0; vertices], Vec::new());
        if !Self::is_cheap(vertices, stars.clone().map(|star| star.len())) {
            let mut graph =
                Graph { edges: vec![Vec::new(); vertices], degrees: vec![0; vertices], draws: 0, tails: Vec::new() };
            for spokes in stars {
                merge(spokes, &mut places, &mut star);
                graph.join(&mut star);
            }
            return graph.factor(&mut places);
        }
        let mut edges = vec![0.0; vertices * vertices];
        for spokes in stars {
            merge(spokes, &mut places, &mut star);
            let share = 1.0 / star.iter().map(|spoke| spoke.1).sum::<f64>();
            for (at, &(vertex, weight)) in star.iter().enumerate() {
                let (row, weight) = (&mut edges[vertex as usize * vertices..][..vertices], weight * share);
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
            star.extend((0..).zip(own.iter().copied()).skip(vertex + 1).filter(|spoke| spoke.1 > 0.0));
            let share = factor.push(vertex as u32, &star);
            for &(other, weight) in &star {
                let (next, row) =
                    (other as usize + 1, &mut later[(other as usize - vertex - 1) * vertices..][..vertices]);
                add_multiple(&mut row[next..], weight * share, &own[next..]);
            }
        }
        factor
    }

    /// Adds the next pivot, and returns the reciprocal of its weight.
    fn push(&mut self, vertex: u32, star: &[Spoke]) -> f64 {
        let share = if star.is_empty() { 0.0 } else { 1.0 / star.iter().map(|spoke| spoke.1).sum::<f64>() };
        self.shares.extend(star.iter().map(|&(other, weight)| (other, weight * share)));
        self.pivots.push((vertex, share, self.shares.len()));
        share
    }

    /// Turns each vertex's net flow into its potential.
    pub fn solve(&self, values: &mut [f64]) {
        let shares = |pivot: usize| {
            &self.shares[pivot.checked_sub(1).map_or(0, |last| self.pivots[last].2)..self.pivots[pivot].2]
        };
        for (pivot, &(vertex, ..)) in self.pivots.iter().enumerate() {
            let flow = values[vertex as usize];
            shares(pivot).iter().for_each(|&(other, share)| values[other as usize] += share * flow);
        }
        for (pivot, &(vertex, share, _)) in self.pivots.iter().enumerate().rev() {
            let around: f64 = shares(pivot).iter().map(|&(other, share)| share * values[other as usize]).sum();
            values[vertex as usize] = share * values[vertex as usize] + around;
        }
    }
}

/// A sparse graph during its elimination.
struct Graph {
    /// Both ways, with repeats, and with those to vertices that are gone.
    edges: Vec<Vec<Spoke>>,
    /// The edges to vertices that are left, or [`GONE`].
    degrees: Vec<u32>,
    draws: usize,
    /// For each spoke of a star, the weight of all from it on.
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

    /// Joins each of a star's ends to one with a heavier spoke, or all of three to each other.
    fn join(&mut self, star: &mut [Spoke]) {
        let total: f64 = star.iter().map(|spoke| spoke.1).sum();
        if star.len() <= 3 {
            for (i, j) in [(0, 1), (0, 2), (1, 2)].into_iter().filter(|&(_, j)| j < star.len()) {
                self.link(star[i].0, star[j].0, star[i].1 / total * star[j].1);
            }
            return;
        }
        star.sort_unstable_by(|a, b| a.1.total_cmp(&b.1));
        self.tails.clear();
        self.tails.extend(star.iter().map(|spoke| spoke.1));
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
            let is_left = |&(other, _): &Spoke| {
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
