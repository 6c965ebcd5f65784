//! Matrices: variables that are stored as rows, with a column for each row of the data.
//!
//! A variable is no column of the table, so a million of them cost only their values and names. An
//! array is read where it lies. A table is turned once into blocks of whole variables, each in the
//! smallest type that holds it, which go to a temporary file when memory is short.

mod ids;
mod listed;
mod names;
mod samples;
mod strided;
mod table;

use std::{
    fmt,
    ops::Range,
    str::FromStr,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use arrow_array::{Array, ArrayRef, StringArray};
pub(crate) use listed::PlannedMatrix;
pub(crate) use samples::Samples;
use serde::Deserialize;
use strided::StridedArray;
use table::Blocks;

use super::{Gather, change_detector::ChangeDetector};
use crate::{
    base::{
        error::{Error, Result, refuse},
        progress::Progress,
        text::quote,
    },
    data::{
        groups::Groups,
        input::{Data, Input, Reading},
    },
    numeric::batch::Source,
};

/// Variables that are stored as rows. In a formula, its name stands for all of them.
///
/// It parses from `NAME=FILE`.
///
/// ```
/// use std::sync::Arc;
///
/// use manyfit::arrow_array::{ArrayRef, Float64Array, Int8Array, RecordBatch};
/// use manyfit::{Matrix, Options, Table};
///
/// let dose = Arc::new(Float64Array::from(vec![0.0, 1.0, 2.0, 3.0])) as ArrayRef;
/// let genes = Matrix::array("genes", Arc::new(Int8Array::from(vec![1, 3, 2, 6, 9, 7, 4, 4])), 2)?;
/// let options = Options { matrix: vec![genes], ..Options::default() };
/// let model = manyfit::fit(RecordBatch::try_from_iter([("dose", dose)])?, "genes ~ dose", &options)?;
/// assert_eq!(model.table(Table::Models)?.num_rows(), 2);
/// # Ok::<(), manyfit::Error>(())
/// ```
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Matrix {
    name: String,
    origin: Origin,
}

#[derive(Clone)]
enum Origin {
    /// A table, and its open reader between the reading of its header and of its rows, since a pipe can be opened only
    /// once.
    Table(Data, Arc<Mutex<Option<Input>>>),
    /// With the names of its variables and its samples, or else with the data's rows in their order.
    Array(StridedArray, Option<Box<[StringArray; 2]>>),
    /// One variable, which has the values of the data's column of the same name.
    Column(StridedArray),
}

impl Matrix {
    /// A table with a row for each variable, a column of their `names`, and a column for each of the data's `id`s.
    pub fn table(name: impl Into<String>, table: impl Into<Data>) -> Self {
        Self { name: name.into(), origin: Origin::Table(table.into(), Arc::default()) }
    }

    /// So many `variables`, one after another, each with a value for every row of the data. They are
    /// named `name[0]` and so on. The numbers may be of any type, with NaN for a gap, and are not copied.
    pub fn array(name: impl Into<String>, values: ArrayRef, variables: usize) -> Result<Self> {
        let Some(rows) = values.len().checked_div(variables).filter(|rows| rows * variables == values.len()) else {
            refuse!("{} values do not make {variables} variables", values.len());
        };
        let array = StridedArray::new(&values, 0, &[(variables, rows as isize), (rows, 1)])?;
        Ok(Self { name: name.into(), origin: Origin::Array(array, None) })
    }

    /// Like [`Self::array`], as NumPy describes one: the first value is at `origin`, and each axis has a length and
    /// a stride. The first runs over the variables, and the others over the rows.
    #[cfg(feature = "internals")]
    pub fn strided(name: impl Into<String>, values: &ArrayRef, origin: usize, axes: &[(usize, isize)]) -> Result<Self> {
        Ok(Self { name: name.into(), origin: Origin::Array(StridedArray::new(values, origin, axes)?, None) })
    }

    /// An array as a [table](Self::table) with these names.
    #[cfg(feature = "internals")]
    pub fn named(mut self, variables: StringArray, samples: StringArray) -> Self {
        if let Origin::Array(_, names) = &mut self.origin {
            *names = Some([variables, samples].into());
        }
        self
    }

    /// Makes an array of one variable supply the values of the data's column of the same name, which is only a
    /// placeholder.
    #[cfg(feature = "internals")]
    pub fn into_column(self) -> Self {
        match self.origin {
            Origin::Array(values, _) => Self { origin: Origin::Column(values), ..self },
            _ => self,
        }
    }

    /// The files that would be read.
    pub fn files(&self) -> Result<Vec<std::path::PathBuf>> {
        if let Origin::Table(data, _) = &self.origin { data.files() } else { Ok(Vec::new()) }
    }

    /// Those files, and the folder or glob that they are found by.
    pub(crate) fn paths(&self) -> Result<Vec<std::path::PathBuf>> {
        if let Origin::Table(data, _) = &self.origin { data.paths() } else { Ok(Vec::new()) }
    }

    pub(crate) fn is_table(&self) -> bool {
        matches!(self.origin, Origin::Table(..))
    }

    /// Whether its samples are matched to the data's rows by name, and not by position.
    pub(crate) fn names_its_samples(&self) -> bool {
        matches!(self.origin, Origin::Table(..) | Origin::Array(_, Some(_)))
    }

    /// What a formula calls it, unless it only holds a column's values.
    pub(crate) fn name(&self) -> Option<&str> {
        (!matches!(self.origin, Origin::Column(_))).then_some(&self.name)
    }

    fn about(&self, why: Error) -> Error {
        why.about(format_args!("the matrix {}", quote(&self.name)))
    }

    /// The names of its columns. `wanted` are those that a text file's header is likely to hold.
    fn header(&self, wanted: &[&str], reading: &Reading) -> Result<Vec<String>> {
        match &self.origin {
            Origin::Table(data, waiting) => {
                let input = open(data, waiting, wanted, reading).map_err(|why| self.about(why))?;
                let names = input.names.clone();
                if !data.is_held() && !data.is_rereadable() {
                    *waiting.lock().unwrap_or_else(PoisonError::into_inner) = Some(input);
                }
                Ok(names)
            }
            Origin::Array(_, Some(names)) => Ok(names[1].iter().flatten().map(str::to_owned).collect()),
            _ => Ok(Vec::new()),
        }
    }

    /// Its entry in a plan before it is read, with one placeholder variable.
    pub(crate) fn listed(&self) -> PlannedMatrix {
        PlannedMatrix {
            is_column: self.name().is_none(),
            ..PlannedMatrix::new(&self.name, self.names_its_samples(), [&self.name])
        }
    }

    /// Reads its values for `samples`. A table stays in memory up to `job.room` bytes, which are deducted, and the rest
    /// goes to disk.
    pub(crate) fn load(&self, samples: &Samples, job: &mut LoadContext<'_>) -> Result<Arc<LoadedMatrix>> {
        let about = |why: Error| self.about(why);
        let (variables, cells) = match &self.origin {
            Origin::Table(data, waiting) => open(data, waiting, &Vec::from_iter(samples.names()), job.reading)
                .and_then(|input| table::read(&self.name, input, samples, job))
                .map(|(names, blocks)| (names, Cells::Blocks(blocks))),
            Origin::Array(values, names) => self.place(values, names.as_deref(), samples, job),
            Origin::Column(values) => self.place(values, None, samples, job),
        }
        .map_err(about)?;
        if variables.is_empty() {
            return Err(about(Error::Input("it has no variables".to_owned())));
        }
        let change_detector = if let (Cells::Array(values, _), true) = (&cells, job.guarded) {
            Some(values.change_detector())
        } else {
            None
        };
        let marks = if let Cells::Array(values, _) = &cells {
            job.reading.marks.numbers_in(&values.data_type)?
        } else {
            Vec::new()
        };
        Ok(Arc::new(LoadedMatrix { variables, cells, marks, change_detector }))
    }

    fn place(
        &self,
        values: &StridedArray,
        names: Option<&[StringArray; 2]>,
        samples: &Samples,
        job: &mut LoadContext<'_>,
    ) -> Result<(StringArray, Cells)> {
        let (count, rows) = (values.variables, values.samples());
        match names {
            Some([variables, header]) if (variables.len(), header.len()) == (count, rows) => {
                let header: Vec<&str> = header.iter().map(Option::unwrap_or_default).collect();
                let places = samples.find(&header, job)?;
                samples::note_unused(&self.name, &header, &places, job);
                let in_order = places.iter().copied().eq(0..places.len());
                Ok((variables.clone(), Cells::Array(values.clone(), (!in_order).then_some(places))))
            }
            Some(_) => refuse!("its names are not as many as its {count} variables and {rows} samples"),
            None if rows != samples.rows => refuse!(
                "it has {count} variables of {rows} values, but the data has {} rows; an array has a row for each variable",
                samples.rows
            ),
            None => {
                let names = StringArray::from_iter_values((0..count).map(|at| format!("{}[{at}]", self.name)));
                Ok((names, Cells::Array(values.clone(), None)))
            }
        }
    }
}

/// A matrix's table, which may be open and `waiting` already.
fn open(data: &Data, waiting: &Mutex<Option<Input>>, wanted: &[&str], reading: &Reading) -> Result<Input> {
    let opened = waiting.lock().unwrap_or_else(PoisonError::into_inner).take();
    opened.map_or_else(|| Input::open(data.clone(), wanted, &Reading { is_matrix: true, ..reading.clone() }), Ok)
}

impl FromStr for Matrix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('=') {
            Some((name, path)) if !name.is_empty() && !path.is_empty() => Ok(Self::table(name, path)),
            _ => refuse!("{} is not NAME=FILE, such as genes=counts.tsv", quote(text)),
        }
    }
}

impl TryFrom<String> for Matrix {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Matrix({:?})", self.name)
    }
}

/// The state that all matrices of one fit use while they are read.
pub(crate) struct LoadContext<'a> {
    pub reading: &'a Reading,
    pub progress: &'a Progress,
    /// The bytes that they may still take.
    pub room: usize,
    /// Whether the owner of an array may write to it after the fit.
    pub guarded: bool,
    /// Notes for the user. None are added if the data is only a part of the user's table.
    pub notes: Vec<String>,
    /// How many tables are still to be read that may have the column of `names`. It is `None` once one has had it.
    pub unnamed_tables: Option<usize>,
}

/// A matrix whose samples are the data's rows.
pub(crate) struct LoadedMatrix {
    pub variables: StringArray,
    cells: Cells,
    /// The numbers that stand for gaps in an array. A table's became gaps as it was read.
    marks: Vec<f64>,
    pub(super) change_detector: Option<ChangeDetector>,
}

enum Cells {
    /// With each row's place among its samples, unless that is the row's own.
    Array(StridedArray, Option<Vec<usize>>),
    Blocks(Blocks),
}

/// Some of a matrix's samples.
enum SampleSelection {
    Run(Range<usize>),
    Each(Vec<usize>),
}

impl LoadedMatrix {
    /// Writes some variables on some grouped rows to `out`, one after another.
    pub fn read(&self, groups: &Groups, variables: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        if !rows.is_empty() {
            self.read_picked(variables, &self.pick(groups, rows), out);
        }
    }

    fn pick(&self, groups: &Groups, rows: Range<usize>) -> SampleSelection {
        let places = if let Cells::Array(_, places) = &self.cells { places.as_ref() } else { None };
        match (&groups.positions, places) {
            (None, None) => SampleSelection::Run(rows),
            _ => {
                let rows = groups.places(rows).map(|(piece, row)| groups.starts[piece] + row);
                SampleSelection::Each(rows.map(|row| places.map_or(row, |places| places[row])).collect())
            }
        }
    }

    fn read_picked(&self, variables: Range<usize>, picked: &SampleSelection, out: &mut [f64]) {
        match &self.cells {
            Cells::Array(values, _) => values.read(variables, picked, out),
            Cells::Blocks(blocks) => blocks.read(variables, picked, out),
        }
        for &mark in &self.marks {
            out.iter_mut().for_each(|value| *value = if *value == mark { f64::NAN } else { *value });
        }
    }

    /// The values of one that stands in for a column, on some of the data's rows.
    pub fn first(&self, rows: Range<usize>) -> Vec<f64> {
        let mut values = vec![0.0; rows.len()];
        if matches!(self.cells, Cells::Array(_, None)) && !rows.is_empty() {
            self.read_picked(0..1, &SampleSelection::Run(rows), &mut values);
        }
        values
    }

    pub fn epsilon(&self) -> f64 {
        match &self.cells {
            Cells::Array(values, _) => values.epsilon(),
            Cells::Blocks(blocks) => blocks.epsilon,
        }
    }

    /// Returns the error, if any, that occurred while its temporary file was read.
    pub fn check(&self) -> Result<()> {
        if let Cells::Blocks(blocks) = &self.cells { blocks.failure.check() } else { Ok(()) }
    }
}

impl fmt::Debug for LoadedMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Loaded({} variables)", self.variables.len())
    }
}

/// Its first variable, as a column.
impl Gather for Arc<LoadedMatrix> {
    fn read(&self, groups: &Groups, rows: Range<usize>, out: &mut [f64]) {
        LoadedMatrix::read(self, groups, 0..1, rows, out);
    }
}

/// All variables over the grouped rows.
pub(super) struct MatrixSource<'a> {
    matrix: &'a LoadedMatrix,
    groups: &'a Groups,
    /// A cache of the samples of the first range that was read, since a scan reads the same rows for every variable.
    first: OnceLock<(Range<usize>, SampleSelection)>,
}

impl<'a> MatrixSource<'a> {
    pub fn new(matrix: &'a LoadedMatrix, groups: &'a Groups) -> Self {
        Self { matrix, groups, first: OnceLock::new() }
    }
}

impl Source for MatrixSource<'_> {
    fn width(&self) -> usize {
        self.matrix.variables.len()
    }

    fn rows(&self, _: usize) -> usize {
        self.groups.rows()
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        match self.first.get_or_init(|| (rows.clone(), self.matrix.pick(self.groups, rows.clone()))) {
            (first, picked) if *first == rows && !rows.is_empty() => self.matrix.read_picked(columns, picked, out),
            _ => self.matrix.read(self.groups, columns, rows, out),
        }
    }

    fn epsilon(&self, _: usize) -> f64 {
        self.matrix.epsilon()
    }
}
