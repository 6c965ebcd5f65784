//! Each level's ZᵀWZ, ZᵀWX and ZᵀWy, in either precision. Every later step works on these, and not on the rows.

use super::tree::Tree;
use crate::{base::vectors::vectorised, numeric::linalg::double_double::Real};

/// The power of two that brings the largest of some values between 1 and 2, as far as f64 has one.
pub(super) fn unit_of(values: &[f64]) -> f64 {
    let largest =
        values.iter().fold(0.0_f64, |largest, value| if value.abs() > largest { value.abs() } else { largest });
    if largest > 0.0 { libm::ldexp(1.0, -libm::ilogb(largest).clamp(-1000, 1000)) } else { 1.0 }
}

/// The products of each front's own columns with all of its columns, at the [addresses](super::tree::Front::address).
pub(super) struct LevelSums<'a, T> {
    pub tree: &'a Tree,
    /// Empty if all are 1.
    weights: &'a [f64],
    pub values: Vec<T>,
    by_level: Vec<T>,
}

impl<'a, T: Real> LevelSums<'a, T> {
    /// Sums ZᵀWZ. The dense columns are still to be [set](Self::set_dense).
    pub fn new(tree: &'a Tree, weights: &'a [f64]) -> Self {
        let mut sums = Self { tree, weights, values: vec![T::default(); tree.length], by_level: Vec::new() };
        for (index, component) in tree.components.iter().enumerate() {
            for (column, values) in component.columns.iter().enumerate() {
                sums.set_products(index, |row| values[row].into(), |_, own| own + column);
            }
            let others = (0..tree.components.len()).filter(|&other| other != index);
            others.filter(|&other| tree.layers[other] >= tree.layers[index]).for_each(|other| sums.cross(index, other));
        }
        sums
    }

    /// Sums the products with one of the dense columns, which has a `value` in each row.
    #[inline(always)]
    pub fn set_dense(&mut self, column: usize, value: impl Fn(usize) -> T + Copy) {
        let from_end = self.tree.dense - column;
        for component in 0..self.tree.components.len() {
            self.set_products(component, value, |size, _| size - from_end);
        }
    }

    /// Where there is only one random effect, each level's product with one of its front's columns.
    #[inline]
    pub fn of_leaves(&self, column: usize) -> &[T] {
        &self.values[self.tree.fronts[0].address(0, column)..][..self.tree.homes.len()]
    }

    /// `position` gives the other column's from a front's size and the position of the level's own first column.
    #[inline(always)]
    fn set_products(&mut self, component: usize, value: impl Fn(usize) -> T, position: impl Fn(usize, usize) -> usize) {
        let (Self { tree, weights, values, by_level }, keys) = (self, |tree: &Tree| tree.keys[component].clone());
        for (index, column) in tree.components[component].columns.iter().enumerate() {
            by_level.clear();
            by_level.resize(keys(tree).len(), T::default());
            vectorised(
                #[inline(always)]
                || {
                    for (row, (&level, &own)) in tree.levels_of(component).iter().zip(column).enumerate() {
                        let own = weights.get(row).map_or(T::from(own), |&weight| T::from(own) * weight.into());
                        by_level[level as usize] = by_level[level as usize] + own * value(row);
                    }
                },
            );
            for (home, &sum) in tree.homes[keys(tree)].iter().zip(&*by_level) {
                let (front, own) = (&tree.fronts[home.front as usize], home.position as usize);
                values[front.address(own + index, position(front.size, own)) + home.member as usize] = sum;
            }
        }
    }

    /// Sums the products of two components, of which the other is in the same layer or a later one.
    fn cross(&mut self, component: usize, other: usize) {
        let tree = self.tree;
        let rows = tree.levels_of(component).iter().zip(tree.levels_of(other));
        for (row, (&level, &other_level)) in rows.enumerate() {
            let (home, key) = (
                tree.homes[tree.keys[component].start + level as usize],
                tree.keys[other].start + other_level as usize,
            );
            let (front, weight) = (&tree.fronts[home.front as usize], self.weights.get(row).copied().unwrap_or(1.0));
            let position = match tree.layers[other] == front.layer {
                true => tree.homes[key].position,
                false => front.levels[front.levels.partition_point(|level| (level.key as usize) < key)].position,
            };
            for (i, own) in (home.position as usize..).zip(&tree.components[component].columns) {
                for (j, theirs) in (position as usize..).zip(&tree.components[other].columns) {
                    let sum = &mut self.values[front.address(i, j) + home.member as usize];
                    *sum = *sum + T::from(own[row]) * weight.into() * theirs[row].into();
                }
            }
        }
    }
}
