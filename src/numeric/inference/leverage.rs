//! Leverage: the diagonal of the hat matrix H = Z·Zᵀ, where Z is the weighted design in an orthonormal basis.

use crate::base::lanes::Lane;

/// Adds Σⱼ Zᵢⱼ² to the leverage of each row i. `columns` holds some columns of Z, one after another.
#[inline(always)]
pub(crate) fn add_leverages<V: Lane>(leverages: &mut [V], columns: &[V]) {
    for column in columns.chunks_exact(leverages.len().max(1)) {
        for (leverage, value) in leverages.iter_mut().zip(column) {
            *leverage = *leverage + value.squared();
        }
    }
}
