//! The order in which the random effects are eliminated: a multifrontal tree (Liu 1992).
//!
//! Its leaves are the levels of the finest factor, and its layers the factors that those are nested in. Any other factor
//! joins the first layer that it is nested in, or else the root. A *front* is a node's own random effects, then those
//! of later nodes that share its rows, and then the *dense* columns: the fixed terms and the target.

use std::ops::Range;

use super::components::Component;
use super::evaluation::first;
use crate::{
    base::{
        error::{Result, refuse},
        lanes::MAX_LANES,
        memory::{Limit, SPARE},
    },
    numeric::projection::Effect,
};

/// The most random effects in one front. They form a dense block, whose time grows with their cube.
const MAX_CROSSED_EFFECTS: usize = 1000;

/// Fewer leaves than this, or fronts with more columns than the next, gain nothing from a leaf in each lane.
const MIN_MEMBERS_FOR_LANES: usize = 3;
const MAX_COLUMNS_FOR_LANES: usize = 48;

/// One level of one component in a front.
#[derive(Clone, Copy)]
pub(super) struct FrontLevel {
    /// Its number among the levels of all components.
    pub key: u32,
    pub component: u32,
    /// Of its first column.
    pub position: u32,
}

/// One node or, in the first layer, all the leaves that have the same later columns: its members.
#[derive(Default)]
pub(super) struct Front {
    pub layer: usize,
    pub members: usize,
    /// The columns that it eliminates, and all of its columns.
    pub own: usize,
    pub size: usize,
    /// By rising key. Of leaves, they are the first member's.
    pub levels: Vec<FrontLevel>,
    pub parent: usize,
    /// The place in the parent of each column that it does not eliminate.
    pub places: Vec<usize>,
    /// Where its sums begin, and the members that they have room for.
    start: usize,
    pub stride: usize,
}

impl Front {
    /// Where the first member's product of one of its own columns with any column is among the sums.
    #[inline(always)]
    pub fn address(&self, own: usize, column: usize) -> usize {
        self.start + (column * self.own + own) * self.stride
    }

    pub fn takes_lanes(&self) -> bool {
        self.members >= MIN_MEMBERS_FOR_LANES && self.size <= MAX_COLUMNS_FOR_LANES
    }

    pub fn own_levels(&self) -> impl Iterator<Item = (usize, usize)> + Clone {
        let own = self.levels.iter().take_while(|level| (level.position as usize) < self.own);
        own.map(|level| (level.component as usize, level.position as usize))
    }
}

/// Where a level is eliminated.
#[derive(Clone, Copy, Default)]
pub(super) struct Home {
    pub front: u32,
    pub member: u32,
    pub position: u32,
}

pub(super) struct Tree {
    pub factors: Vec<Effect>,
    /// By layer.
    pub components: Vec<Component>,
    /// For each component, its layer and the keys of its levels.
    pub layers: Vec<usize>,
    pub keys: Vec<Range<usize>>,
    /// Each comes after its children, so the last is the root.
    pub fronts: Vec<Front>,
    /// By key.
    pub homes: Vec<Home>,
    pub dense: usize,
    /// The number of sums.
    pub length: usize,
    /// The entries (i, j) with i ≥ j of the components' covariance matrices, by layer.
    pub parameters: Vec<[usize; 2]>,
    /// For each layer, the number of parameters of the earlier ones; and then that of all.
    pub earlier_parameters: Vec<usize>,
}

impl Tree {
    pub fn new(factors: Vec<Effect>, mut components: Vec<Component>, dense: usize) -> Self {
        let (chain, layer_of) = choose_layers(&factors, &components);
        components.sort_by_key(|component| layer_of[component.term]);
        let (mut keys, mut parameters) = (Vec::new(), Vec::new());
        let (mut earlier_parameters, mut key, mut place) = (vec![0; chain.len() + 2], 0, 0);
        for component in &mut components {
            let (levels, first) = (factors[component.term].count(), place);
            (key, place) = (key + levels, place + component.columns.len());
            keys.push(key - levels..key);
            component.places = first..place;
            parameters.extend((first..place).flat_map(|i| (first..=i).map(move |j| [i, j])));
            earlier_parameters[layer_of[component.term] + 1..].fill(parameters.len());
        }
        let layers = components.iter().map(|component| layer_of[component.term]).collect();
        let (fronts, homes) = (Vec::new(), vec![Home::default(); key]);
        let mut tree =
            Self { factors, components, layers, keys, fronts, homes, dense, length: 0, parameters, earlier_parameters };

        let leaves = Leaves::new(&tree, &chain);
        let mut order = Vec::from_iter(0..leaves.first_rows.len() as u32);
        if !leaves.later.is_empty() {
            let ancestors = |leaf: u32| chain[1..].iter().rev().map(move |&term| (term, leaf));
            let path = |leaf: u32| ancestors(leaf).map(|(term, leaf)| leaves.level(&tree.factors[term], leaf));
            order.sort_by(|&a, &b| path(a).cmp(path(b)).then_with(|| leaves.later_of(a).cmp(leaves.later_of(b))));
        }
        let root = tree.grow(&leaves, &chain, chain.len(), &order);
        tree.fronts[root].places = (0..dense).collect();
        tree
    }

    /// Refuses too many crossed effects, and work matrices that memory does not hold.
    pub fn check_size(&self, limit: &Limit) -> Result<()> {
        let most = self.fronts.iter().map(|front| front.own).max().unwrap_or(0);
        if most > MAX_CROSSED_EFFECTS {
            refuse!(
                "the factors that cross the largest have {most} random effects together, and the limit is {MAX_CROSSED_EFFECTS}; nest them, as in (1 | a/b), or fit fewer levels at a time"
            );
        }
        // The reference has the most: two square matrices of jets in double-double.
        let bytes = |front: &Front| 32 * first(self.earlier_parameters[front.layer + 1]) * front.size.pow(2);
        match self.fronts.iter().map(bytes).max().unwrap_or(0).saturating_sub(SPARE) {
            0 => Ok(()),
            bytes => limit.require(bytes, || "the derivatives by so many variances of crossed effects"),
        }
    }

    /// The number of columns of all components.
    pub fn width(&self) -> usize {
        self.components.last().map_or(0, |component| component.places.end)
    }

    /// Each row's level in a component.
    pub fn levels_of(&self, component: usize) -> &[u32] {
        &self.factors[self.components[component].term].of_row
    }

    /// Adds the front of some leaves in a layer, after those of its children, and returns its index.
    fn grow(&mut self, leaves: &Leaves, chain: &[usize], layer: usize, members: &[u32]) -> usize {
        let (mut keys, mut children) = (Vec::new(), Vec::new());
        let of_leaves = self.layers.partition_point(|&own| own == 0);
        let own_key = |tree: &Self, component: usize, leaf: u32| {
            tree.keys[component].start as u32 + leaves.level(&tree.factors[tree.components[component].term], leaf)
        };
        if layer == 0 {
            keys.extend((0..of_leaves).map(|component| own_key(self, component, members[0])));
            keys.extend(leaves.later_of(members[0]));
        } else {
            let is_sibling = |&a: &u32, &b: &u32| match layer {
                1 => leaves.later.is_empty() || leaves.later_of(a) == leaves.later_of(b),
                _ => {
                    leaves.level(&self.factors[chain[layer - 1]], a) == leaves.level(&self.factors[chain[layer - 1]], b)
                }
            };
            for family in Vec::from_iter(members.chunk_by(is_sibling)) {
                let child = self.grow(leaves, chain, layer - 1, family);
                let Front { levels, own, .. } = &self.fronts[child];
                keys.extend(levels.iter().filter(|level| level.position as usize >= *own).map(|level| level.key));
                children.push(child);
            }
            keys.sort_unstable();
            keys.dedup();
        }

        let (index, members) = (self.fronts.len(), if layer == 0 { members } else { &members[..1] });
        let mut front = Front { layer, members: members.len(), start: self.length, ..Front::default() };
        for key in keys {
            let (component, position) = (self.keys.partition_point(|own| own.end <= key as usize), front.size as u32);
            front.levels.push(FrontLevel { key, component: component as u32, position });
            front.size += self.components[component].columns.len();
            if self.layers[component] == layer {
                front.own = front.size;
                for (&leaf, member) in members.iter().zip(0..) {
                    let key = if layer == 0 { own_key(self, component, leaf) } else { key };
                    self.homes[key as usize] = Home { front: index as u32, member, position };
                }
            }
        }
        front.size += self.dense;
        front.stride = if front.takes_lanes() { front.members.next_multiple_of(MAX_LANES) } else { front.members };
        self.length += front.own * front.size * front.stride;
        for child in children {
            let child = &mut self.fronts[child];
            child.parent = index;
            for level in child.levels.iter().filter(|level| level.position as usize >= child.own) {
                let position = front.levels[front.levels.partition_point(|own| own.key < level.key)].position as usize;
                child.places.extend(position..position + self.components[level.component as usize].columns.len());
            }
            child.places.extend(front.size - self.dense..front.size);
        }
        self.fronts.push(front);
        index
    }
}

/// The levels of the finest factor.
struct Leaves {
    first_rows: Vec<u32>,
    /// For one leaf after another, the rising keys of the levels of later layers that its rows have; and where each
    /// leaf's end. Both are empty if there is only one layer of components.
    later: Vec<u32>,
    ends: Vec<usize>,
}

impl Leaves {
    fn new(tree: &Tree, chain: &[usize]) -> Self {
        let (factor, mut later, mut ends) = (&tree.factors[chain[0]], Vec::new(), Vec::new());
        let mut first_rows = vec![0; factor.count()];
        factor.of_row.iter().enumerate().rev().for_each(|(row, &leaf)| first_rows[leaf as usize] = row as u32);
        let components = tree.layers.partition_point(|&layer| layer == 0)..tree.layers.len();
        if !components.is_empty() {
            let ((rows, starts), mut keys) = (factor.rows_by_level(), Vec::new());
            for rows in starts.windows(2).map(|ends| &rows[ends[0] as usize..ends[1] as usize]) {
                for component in components.clone() {
                    let (first, levels) = (tree.keys[component].start as u32, tree.levels_of(component));
                    keys.extend(rows.iter().map(|&row| first + levels[row as usize]));
                }
                keys.sort_unstable();
                keys.dedup();
                later.append(&mut keys);
                ends.push(later.len());
            }
        }
        Self { first_rows, later, ends }
    }

    /// A leaf's level in a factor that it is nested in.
    fn level(&self, factor: &Effect, leaf: u32) -> u32 {
        factor.of_row[self.first_rows[leaf as usize] as usize]
    }

    fn later_of(&self, leaf: u32) -> &[u32] {
        let end = |leaf: Option<usize>| leaf.and_then(|leaf| self.ends.get(leaf)).copied().unwrap_or(0);
        &self.later[end((leaf as usize).checked_sub(1))..end(Some(leaf as usize))]
    }
}

/// The factor that defines each layer but the root, and every factor's layer. Of the finest factors, the leaves are the
/// one that leaves the fewest random effects to the root.
fn choose_layers(factors: &[Effect], components: &[Component]) -> (Vec<usize>, Vec<usize>) {
    let (all, levels) = (0..factors.len(), |term: usize| factors[term].count());
    let nesting = Vec::from_iter(all.clone().flat_map(|inner| {
        let is_nested = move |outer: usize| factors[inner].is_nested_in(&factors[outer].of_row);
        all.clone().map(move |outer| inner == outer || (levels(inner) >= levels(outer) && is_nested(outer)))
    }));
    let is_nested = |inner: usize, outer: usize| nesting[inner * factors.len() + outer];
    let is_finer = |inner: usize, outer: usize| is_nested(inner, outer) && levels(inner) > levels(outer);
    let used = || components.iter().map(|component| component.term);
    let from_leaves = |leaves: usize| {
        let coarser = |&last: &usize| used().filter(|&outer| is_finer(last, outer)).max_by_key(|&outer| levels(outer));
        let chain = Vec::from_iter(std::iter::successors(Some(leaves), coarser));
        let layer = |term: usize| chain.iter().position(|&outer| is_nested(term, outer)).unwrap_or(chain.len());
        let layers = Vec::from_iter(all.clone().map(layer));
        (chain, layers)
    };
    let crossed = |(chain, layers): &(Vec<usize>, Vec<usize>)| -> usize {
        let at_root = components.iter().filter(|component| layers[component.term] == chain.len());
        at_root.map(|component| levels(component.term) * component.columns.len()).sum()
    };
    let finest = used().filter(|&term| !used().any(|inner| is_finer(inner, term)));
    finest.map(from_leaves).min_by_key(crossed).expect("there is a component")
}
