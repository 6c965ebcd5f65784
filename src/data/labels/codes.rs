//! Numbers the distinct values of a column of any flat type, in their sorted order.

use std::{hash::Hash, sync::Arc};

use arrow_array::{
    Array, ArrayRef, BinaryArray, Int64Array,
    cast::AsArray,
    new_null_array,
    types::{Decimal128Type, Decimal256Type, Float64Type, Int64Type, UInt64Type},
};
use arrow_cast::cast;
use arrow_schema::DataType;
use hashbrown::HashMap;
use rayon::prelude::*;

use super::{Value, text, value::is_composed};
use crate::{
    base::{
        error::{Result, refuse},
        parallel::spread,
    },
    data::input::{is_bytes, value_type},
};

/// A column as its distinct values and each row's index among them.
pub(crate) struct Coded {
    /// Numbers by value, text by bytes, and last a null. Some may be unused.
    pub levels: ArrayRef,
    /// For each piece.
    pub codes: Vec<Vec<u32>>,
}

impl Coded {
    pub fn new(pieces: &[ArrayRef]) -> Result<Self> {
        let data_type = value_type(pieces[0].data_type());
        if data_type.is_nested() {
            refuse!("it is nested ({data_type}), and only flat columns can be used");
        }
        if data_type.is_null() {
            return Ok(Self {
                levels: new_null_array(data_type, 1),
                codes: pieces.iter().map(|piece| vec![0; piece.len()]).collect(),
            });
        }
        // A dictionary's values stand for its rows, and neighbouring pieces often share them.
        let mut sources: Vec<ArrayRef> = Vec::new();
        let mut source_of = Vec::new();
        for piece in pieces {
            let values = piece.as_any_dictionary_opt().map(|dictionary| dictionary.values());
            if !values.zip(sources.last()).is_some_and(|(values, last)| values.to_data().ptr_eq(&last.to_data())) {
                sources.push(Arc::clone(values.unwrap_or(piece)));
            }
            source_of.push(sources.len() - 1);
        }
        sources.push(new_null_array(data_type, 1));

        let Self { levels, codes } = match dense(&sources, data_type)? {
            Some(coded) => coded,
            None => hashed(&sources, data_type)?.composed()?,
        };
        let null = levels.len() as u32 - 1;
        if !pieces.iter().any(|piece| piece.as_any_dictionary_opt().is_some()) {
            return Ok(Self { levels, codes: codes.into_iter().take(pieces.len()).collect() });
        }
        let look_up = |(piece, source): (&ArrayRef, usize)| match piece.as_any_dictionary_opt() {
            None => Ok(codes[source].clone()),
            Some(dictionary) => {
                let keys = cast(dictionary.keys(), &DataType::Int32)?;
                let keys = keys.as_primitive::<arrow_array::types::Int32Type>();
                let code = |&key: &i32| codes[source].get(key as usize).copied().unwrap_or(null);
                Ok(with_nulls(keys, keys.values().iter().map(code).collect(), null))
            }
        };
        Ok(Self { levels, codes: spread(pieces.iter().zip(source_of)).try_map(look_up)? })
    }

    /// Puts the levels in another order: `order` lists the old codes.
    pub fn reorder(&mut self, order: Vec<u32>) -> Result<()> {
        let mut ranks = vec![0; order.len()];
        order.iter().zip(0..).for_each(|(&code, rank)| ranks[code as usize] = rank);
        self.renumber(&ranks, order)
    }

    /// `ranks` has each old code's new one, and `kept` an old code for each new one.
    fn renumber(&mut self, ranks: &[u32], kept: Vec<u32>) -> Result<()> {
        recode(&mut self.codes, ranks);
        self.levels = arrow_select::take::take(&self.levels, &arrow_array::UInt32Array::from(kept), None)?;
        Ok(())
    }

    /// Merges levels that are the same text in different Unicode forms, and keeps the NFC spelling if it occurs.
    fn composed(mut self) -> Result<Self> {
        let levels = Arc::clone(&self.levels);
        let is_composed = |code: usize| text(&levels, code).is_none_or(is_composed);
        if !levels.data_type().is_string() || (0..levels.len()).into_par_iter().with_min_len(4096).all(is_composed) {
            return Ok(self);
        }
        let mut sorted: Vec<_> =
            (0..levels.len()).map(|code| (Value::of(&levels, code), !is_composed(code), code)).collect();
        sorted.par_sort_unstable();
        let (mut ranks, mut kept) = (vec![0; levels.len()], Vec::new());
        for same in sorted.chunk_by(|a, b| a.0 == b.0) {
            same.iter().for_each(|&(.., code)| ranks[code] = kept.len() as u32);
            kept.push(same[0].2 as u32);
        }
        self.renumber(&ranks, kept).map(|()| self)
    }
}

pub(super) fn recode(codes: &mut [Vec<u32>], new_codes: &[u32]) {
    spread(codes).for_each(|codes| codes.iter_mut().for_each(|code| *code = new_codes[*code as usize]));
}

fn with_nulls<T: Copy>(array: &dyn Array, mut values: Vec<T>, null: T) -> Vec<T> {
    if let Some(nulls) = array.logical_nulls().filter(|nulls| nulls.null_count() > 0) {
        values.iter_mut().zip(&nulls).filter(|(_, valid)| !valid).for_each(|(value, _)| *value = null);
    }
    values
}

/// Codes integers in a narrow range by subtracting the smallest.
fn dense(sources: &[ArrayRef], data_type: &DataType) -> Result<Option<Coded>> {
    if !data_type.is_integer() || *data_type == DataType::UInt64 {
        return Ok(None);
    }
    let integers = |source: &ArrayRef| {
        Ok::<_, crate::base::error::Error>(cast(source, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
    };
    let widen = |(low, high): (i64, i64), value: i64| (low.min(value), high.max(value));
    let range = |source| {
        let values: Int64Array = integers(source)?;
        Ok(match values.null_count() {
            0 => values.values().iter().copied().fold((i64::MAX, i64::MIN), widen),
            _ => values.iter().flatten().fold((i64::MAX, i64::MIN), widen),
        })
    };
    let ranges = spread(sources).try_map(range)?;
    let (low, high) = ranges.into_iter().fold((i64::MAX, i64::MIN), |a, b| (a.0.min(b.0), a.1.max(b.1)));
    let rows: usize = sources.iter().map(Array::len).sum();
    if low > high || high.abs_diff(low) > rows.min(1 << 24) as u64 {
        return Ok(None);
    }
    let levels = cast(&(low..=high).map(Some).chain([None]).collect::<Int64Array>(), data_type)?;
    let code = |source| {
        let values: Int64Array = integers(source)?;
        let codes = values.values().iter().map(|value| value.wrapping_sub(low) as u32).collect();
        Ok(with_nulls(&values, codes, levels.len() as u32 - 1))
    };
    Ok(Some(Coded { codes: spread(sources).try_map(code)?, levels }))
}

/// A 16-byte sort key. It is two words, since the alignment of a `u128` would pad the hash table.
type Short = (u64, u64);
const NULL: Short = (u64::MAX, u64::MAX);

/// The most bytes of text that lie in their view.
const INLINE_BYTES: u32 = 12;

fn short(bits: u128) -> Short {
    ((bits >> 64) as u64, bits as u64)
}

fn hashed(sources: &[ArrayRef], data_type: &DataType) -> Result<Coded> {
    use DataType::{Binary, Decimal256, Interval, Utf8};
    let is_bytes = is_bytes(data_type);
    if let Decimal256(..) = data_type {
        let values = |index: usize| sources[index].as_primitive::<Decimal256Type>().iter();
        return number(sources, &|index| Ok(values(index).map(|value| value.ok_or(())).collect()));
    }
    if !is_bytes && !matches!(data_type, Interval(_)) {
        return number(sources, &|index| number_keys(&sources[index]));
    }
    if *data_type == DataType::Utf8View {
        let views = |index: usize| sources[index].as_string_view();
        let longest = spread(0..sources.len()).map(|index| views(index).lengths().fold(0, u32::max)).into_iter().max();
        if let Some(longest @ ..=INLINE_BYTES) = longest {
            // Such a view is the length, then the text padded with zeros.
            let key = |&view: &u128| short((view >> 32).swap_bytes() | u128::from(view as u8));
            return number_short(sources, longest as usize, |index| {
                with_nulls(views(index), views(index).views().iter().map(key).collect(), NULL)
            });
        }
    }
    let bytes = |source: &ArrayRef| {
        let source = if is_bytes { Arc::clone(source) } else { cast(source, &Utf8)? };
        Ok(cast(&source, &Binary)?.as_binary::<i32>().clone())
    };
    let bytes: Vec<BinaryArray> = spread(sources).try_map(bytes)?;
    match spread(&bytes).map(|bytes| bytes.offsets().lengths().fold(0, usize::max)).into_iter().max() {
        Some(longest @ ..16) => number_short(sources, longest, |index| text_keys(&bytes[index])),
        _ => number(sources, &|index| Ok(bytes[index].iter().map(|text| text.ok_or(())).collect())),
    }
}

/// Numbers text by its [`Short`] keys. If all values are short enough it uses 8-byte keys, whose hash table fits a
/// faster cache.
fn number_short(sources: &[ArrayRef], longest: usize, keys: impl Fn(usize) -> Vec<Short> + Sync) -> Result<Coded> {
    match longest {
        ..8 => number(sources, &|index| Ok(keys(index).into_iter().map(|(text, length)| text | length).collect())),
        _ => number(sources, &|index| Ok(keys(index))),
    }
}

fn number_keys(source: &ArrayRef) -> Result<Vec<Short>> {
    let signed = |value: i128| short(value as u128 ^ (1 << 127));
    let keys = match *source.data_type() {
        DataType::UInt64 => source.as_primitive::<UInt64Type>().values().iter().map(|&value| (0, value)).collect(),
        DataType::Decimal32(_, scale) | DataType::Decimal64(_, scale) | DataType::Decimal128(_, scale) => {
            let values = cast(source, &DataType::Decimal128(38, scale))?;
            values.as_primitive::<Decimal128Type>().values().iter().copied().map(signed).collect()
        }
        ref float if float.is_floating() => {
            let values = cast(source, &DataType::Float64)?;
            values.as_primitive::<Float64Type>().values().iter().map(|&value| signed(sortable(value).into())).collect()
        }
        _ => {
            let values = cast(source, &DataType::Int64)?;
            values.as_primitive::<Int64Type>().values().iter().map(|&value| signed(value.into())).collect()
        }
    };
    Ok(with_nulls(source, keys, NULL))
}

/// An integer that sorts as `value` does. Both zeros are one, and so are all NaN, which come last.
pub(crate) fn sortable(value: f64) -> i64 {
    let magnitude = if value.is_nan() { f64::NAN } else { value }.abs().to_bits() as i64;
    if value < 0.0 { -magnitude } else { magnitude }
}

/// Up to 15 bytes, padded with zeros, then their number.
fn text_keys(text: &BinaryArray) -> Vec<Short> {
    let bytes = text.value_data();
    let key = |ends: &[i32]| {
        let (start, length) = (ends[0] as usize, (ends[1] - ends[0]) as usize);
        let window = bytes[start..].first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 16];
            padded[..length].copy_from_slice(&bytes[start..][..length]);
            padded
        });
        short(u128::from_be_bytes(window) & !(u128::MAX >> (8 * length)) | length as u128)
    };
    with_nulls(text, text.value_offsets().windows(2).map(key).collect(), NULL)
}

/// Each thread numbers the keys of some sources as it meets them; one sort then merges the numberings.
fn number<K: Copy + Ord + Hash + Send + Sync>(
    sources: &[ArrayRef],
    keys: &(dyn Fn(usize) -> Result<Vec<K>> + Sync),
) -> Result<Coded> {
    struct Distinct<K> {
        key: K,
        chunk: u32,
        code: u32,
        source: u32,
        row: u32,
    }
    let indices: Vec<usize> = (0..sources.len()).collect();
    let chunks = spread(indices.chunks(sources.len().div_ceil(rayon::current_num_threads())).enumerate());
    let numbered = chunks.try_map(|(chunk, indices)| {
        let mut known = HashMap::<K, u32, foldhash::fast::RandomState>::default();
        let (mut distinct, mut codes) = (Vec::new(), Vec::<Vec<u32>>::new());
        for &source in indices {
            let code = |(key, row): (K, u32)| match known.get(&key) {
                Some(&code) => code,
                None => {
                    let code = distinct.len() as u32;
                    distinct.push(Distinct { key, chunk: chunk as u32, code, source: source as u32, row });
                    known.insert(key, code);
                    code
                }
            };
            codes.push(keys(source)?.into_iter().zip(0..).map(code).collect());
        }
        Ok((distinct, codes))
    });
    let (distinct, mut codes): (Vec<Vec<_>>, Vec<Vec<_>>) = numbered?.into_iter().unzip();

    let mut ranks: Vec<Vec<u32>> = distinct.iter().map(|distinct| vec![0; distinct.len()]).collect();
    let mut distinct: Vec<Distinct<K>> = distinct.into_iter().flatten().collect();
    distinct.par_sort_unstable_by_key(|distinct| (distinct.key, distinct.chunk));
    let mut firsts = Vec::new();
    for same in distinct.chunk_by(|a, b| a.key == b.key) {
        same.iter().for_each(|one| ranks[one.chunk as usize][one.code as usize] = firsts.len() as u32);
        firsts.push((same[0].source as usize, same[0].row as usize));
    }
    spread(codes.iter_mut().zip(ranks)).for_each(|(codes, ranks)| {
        codes.iter_mut().flatten().for_each(|code| *code = ranks[*code as usize]);
    });
    let sources: Vec<&dyn Array> = sources.iter().map(AsRef::as_ref).collect();
    Ok(Coded {
        levels: arrow_select::interleave::interleave(&sources, &firsts)?,
        codes: codes.into_iter().flatten().collect(),
    })
}
