//! Reads a matrix from a table, and transposes it into blocks of whole variables.

use std::ops::Range;

use arrow_array::{Array, ArrayRef, StringArray};
use arrow_buffer::{ArrowNativeType, Buffer, MutableBuffer, ScalarBuffer};
use arrow_schema::DataType;

use super::{
    LoadContext, SampleSelection, Samples,
    names::Naming,
    samples::note_unused,
    strided::{BYTE_GAP, SHORT_GAP, StridedArray},
};
use crate::{
    base::{
        error::{Result, refuse},
        message::opt,
        parallel::spread,
        text::quote,
    },
    data::{
        design::{
            about,
            numbers::{epsilon_of, floats},
            plan::is_text,
        },
        formula::Names,
        input::{Input, Need, Piece, Role, value_type},
        labels::display,
        store::{Failure, Store},
    },
    numeric::batch::{TEXT_EPSILON, segments},
};

/// About the most values in a block. Even as f64, while the block is built, they fit in the fixed margin of any memory
/// limit.
const BLOCK_VALUES: usize = 1 << 20;

/// The variables that are transposed together, so that each sample is read in whole cache lines.
const TRANSPOSED_AT_ONCE: usize = 32;

/// Reading this many unwanted bytes takes about as long as one more system call.
const READ_BYTES: usize = 16 << 10;

pub(super) struct Blocks {
    /// Each block's first variable, then the number of variables.
    starts: Vec<usize>,
    /// With its place in the store, if its bytes are there.
    blocks: Vec<(StridedArray, Option<u64>)>,
    store: Store,
    pub epsilon: f64,
    pub failure: Failure,
}

/// The names of a table's variables, and their values for the `samples` in order.
pub(super) fn read(
    matrix: &str,
    input: Input,
    samples: &Samples,
    job: &mut LoadContext<'_>,
) -> Result<(StringArray, Blocks)> {
    if input.names.is_empty() {
        refuse!("it has no columns");
    }
    let given = given_names(&input, job)?;
    let indexes: Vec<usize> = input.indexes().collect();
    let others: Vec<usize> =
        (0..input.names.len()).filter(|column| Some(*column) != given && !indexes.contains(column)).collect();
    let header: Vec<&str> = others.iter().map(|&column| input.names[column].as_str()).collect();
    let places = samples.find(&header, job)?;
    let columns: Vec<usize> = places.iter().map(|&place| others[place]).collect();
    let mut naming = given.map_or_else(|| Naming::among(&input, &columns), |column| Naming::given(&input, column));
    let (all_names, labels) = (input.names.clone(), naming.needs.len());
    let values = columns.iter().map(|&column| Need { column, role: Role::Value });
    let needs: Vec<Need> = naming.needs.iter().copied().chain(values).collect();
    let headings: Vec<String> = columns.iter().map(|&column| input.names[column].clone()).collect();

    let (blocks, failure) = Default::default();
    let mut all = Blocks { starts: vec![0], blocks, store: Store::new(0), epsilon: TEXT_EPSILON, failure };
    let notes = input.scan(&needs, &mut |piece| {
        for Piece { rows, columns } in
            piece.slices((BLOCK_VALUES / needs.len()).max(TRANSPOSED_AT_ONCE)).filter(|piece| piece.rows > 0)
        {
            naming.push(&columns[..labels])?;
            all.push(rows, &columns[labels..], &headings, &mut job.room)?;
            job.progress.advance(rows)?;
        }
        Ok(())
    })?;
    job.notes.extend(notes);
    let (column, names) = naming.finish()?;
    let header: Vec<&str> = others.iter().map(|&other| if other == column { "" } else { &all_names[other] }).collect();
    note_unused(matrix, &header, &places, job);
    Ok((names, all))
}

/// The column that the caller chose for the variables' names. Of several tables, only one need have it.
fn given_names(input: &Input, job: &mut LoadContext<'_>) -> Result<Option<usize>> {
    let Some(name) = &job.reading.names else { return Ok(None) };
    let (names, left) = (Names::new(&input.names), job.unnamed_tables.map(|left| left - 1));
    job.unnamed_tables = left.filter(|_| !names.has(name));
    if !names.has(name) && left != Some(0) {
        return Ok(None);
    }
    names.find(name).map(Some).or_else(|why| refuse!("{}: {why}", opt("names")))
}

impl Blocks {
    fn push(&mut self, variables: usize, columns: &[ArrayRef], headings: &[String], room: &mut usize) -> Result<()> {
        let numbers = |(column, heading): (&ArrayRef, &String)| {
            if let Some(example) =
                is_text(column).then(|| display(column)).transpose()?.iter().flatten().flatten().next()
            {
                refuse!("column {} must hold numbers, but holds text such as {}", quote(heading), quote(example));
            }
            let values = if is_text(column) {
                vec![f64::NAN; variables].into()
            } else {
                floats(column.clone()).map_err(about(heading))?
            };
            Ok((Width::of(&values), values))
        };
        let (widths, values): (Vec<Width>, Vec<ScalarBuffer<f64>>) =
            spread(columns.iter().zip(headings)).try_map(numbers)?.into_iter().unzip();
        self.epsilon =
            columns.iter().map(|column| epsilon_of(value_type(column.data_type()))).fold(self.epsilon, f64::max);
        let (data_type, mut bytes) = match widths.into_iter().max().unwrap_or(Width::Byte) {
            Width::Byte => (
                DataType::UInt8,
                transposed(variables, &values, |value| if value.is_nan() { BYTE_GAP } else { value as u8 }),
            ),
            Width::Short => (
                DataType::Int16,
                transposed(variables, &values, |value| if value.is_nan() { SHORT_GAP } else { value as i16 }),
            ),
            Width::Single => (DataType::Float32, transposed(variables, &values, |value| value as f32)),
            Width::Double => (DataType::Float64, transposed(variables, &values, |value| value)),
        };
        let place = match room.checked_sub(bytes.len()) {
            Some(left) => {
                *room = left;
                None
            }
            None => Some(self.store.append(&std::mem::take(&mut bytes))?.start),
        };
        let (variable_stride, axes) = (columns.len() as isize, vec![(columns.len(), 1)]);
        self.blocks.push((
            StridedArray { bytes, data_type, marks_gaps: true, origin: 0, variables, variable_stride, axes },
            place,
        ));
        self.starts.push(self.starts[self.starts.len() - 1] + variables);
        Ok(())
    }

    pub fn read(&self, variables: Range<usize>, picked: &SampleSelection, out: &mut [f64]) {
        let rows = out.len() / variables.len().max(1);
        let first = self.starts.partition_point(|&start| start <= variables.start) - 1;
        for (&start, (block, place)) in
            self.starts.iter().zip(&self.blocks).skip(first).take_while(|(start, _)| **start < variables.end)
        {
            let own = variables.start.max(start) - start..variables.end.min(start + block.variables) - start;
            let out = &mut out[(start + own.start - variables.start) * rows..][..own.len() * rows];
            match place {
                None => block.read(own, picked, out),
                Some(place) => self.read_stored(block, *place, own, picked, out),
            }
        }
    }

    fn read_stored(
        &self,
        block: &StridedArray,
        place: u64,
        variables: Range<usize>,
        picked: &SampleSelection,
        out: &mut [f64],
    ) {
        let span = match picked {
            SampleSelection::Run(run) => run.clone(),
            SampleSelection::Each(all) => {
                all.iter().copied().min().unwrap_or(0)..all.iter().max().map_or(0, |last| last + 1)
            }
        };
        let (size, samples, rows) =
            (block.data_type.primitive_width().unwrap_or(1), block.samples(), out.len() / variables.len().max(1));
        let together =
            if (samples - span.len()) * size > READ_BYTES { 1 } else { (16 * READ_BYTES).div_ceil(samples * size) };
        for (own, out) in segments(variables, together).zip(out.chunks_mut((together * rows).max(1))) {
            let values = own.start * samples + span.start..(own.end - 1) * samples + span.end;
            let mut bytes = MutableBuffer::from_len_zeroed(values.len() * size);
            self.failure.note(self.store.read(place + (values.start * size) as u64, &mut bytes));
            StridedArray { bytes: bytes.into(), origin: -(values.start as isize), ..block.clone() }
                .read(own, picked, out);
        }
    }
}

/// The smallest type that holds some numbers exactly. Each holds all that the earlier ones do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Width {
    Byte,
    Short,
    Single,
    Double,
}

impl Width {
    fn of(values: &[f64]) -> Self {
        let holds = |exact: fn(f64) -> f64| values.iter().all(|&value| exact(value) == value || value.is_nan());
        match () {
            _ if holds(|value| (value as u8).min(BYTE_GAP - 1).into()) => Self::Byte,
            _ if holds(|value| (value as i16).max(SHORT_GAP + 1).into()) => Self::Short,
            _ if holds(|value| (value as f32).into()) => Self::Single,
            _ => Self::Double,
        }
    }
}

/// Transposes the samples' columns, so that one variable follows another.
fn transposed<T: ArrowNativeType>(
    variables: usize,
    columns: &[ScalarBuffer<f64>],
    narrow: impl Fn(f64) -> T + Sync,
) -> Buffer {
    let mut all = vec![T::default(); variables * columns.len()];
    spread(all.chunks_mut((TRANSPOSED_AT_ONCE * columns.len()).max(1)).enumerate()).for_each(|(index, out)| {
        for (sample, column) in columns.iter().enumerate() {
            let cells = out[sample..].iter_mut().step_by(columns.len());
            cells.zip(&column[index * TRANSPOSED_AT_ONCE..]).for_each(|(cell, &value)| *cell = narrow(value));
        }
    });
    all.into()
}
