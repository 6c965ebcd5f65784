//! The memory that columns take.

use arrow_array::{Array, ArrayRef, cast::AsArray};
use arrow_schema::DataType;

use super::groups::Groups;

/// The bytes that an array takes beside its values.
pub(crate) const ARRAY_BYTES: usize = 256;

/// A column's bytes with each row's value written out, as it is once no dictionary or view shares them.
pub(crate) fn plain_bytes(column: &ArrayRef) -> usize {
    let rows = column.len();
    if let Some(width) = column.data_type().primitive_width() {
        return rows * width;
    }
    let of_views = |views: &[u128]| views.iter().map(|&view| 16 + view as u32 as usize).sum();
    match (column.data_type(), column.as_any_dictionary_opt()) {
        (DataType::Utf8View, _) => of_views(column.as_string_view().views()),
        (DataType::BinaryView, _) => of_views(column.as_binary_view().views()),
        (DataType::RunEndEncoded(..), _) => {
            rows * typical_bytes(&arrow_array::make_array(column.to_data().child_data()[1].clone()))
        }
        (_, Some(coded)) => match coded.values().as_string_opt::<i32>().filter(|values| !values.is_empty()) {
            Some(values) => coded.normalized_keys().into_iter().map(|key| 4 + values.value_length(key) as usize).sum(),
            None => rows * typical_bytes(coded.values()),
        },
        _ => column.to_data().get_slice_memory_size().unwrap_or_else(|_| column.get_buffer_memory_size()),
    }
}

fn typical_bytes(column: &ArrayRef) -> usize {
    plain_bytes(column).div_ceil(column.len().max(1))
}

/// A dictionary's actual bytes: its codes, and its values unless they are those of the `last` piece.
pub(crate) fn held_bytes(column: &ArrayRef, last: Option<&ArrayRef>) -> usize {
    let Some(coded) = column.as_any_dictionary_opt() else { return plain_bytes(column) };
    let is_shared = last
        .and_then(|last| last.as_any_dictionary_opt())
        .is_some_and(|last| last.values().to_data().ptr_eq(&coded.values().to_data()));
    4 * column.len() + if is_shared { 0 } else { plain_bytes(coded.values()) }
}

/// The bytes of the keys in a typical row of results.
pub(crate) fn key_bytes(groups: &Groups) -> usize {
    groups.keys.iter().map(|key| typical_bytes(&key.labels.values)).sum()
}
