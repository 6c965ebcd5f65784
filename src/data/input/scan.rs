//! One table from its batches, or from its files and their folders' names.

use std::{
    collections::{HashMap, HashSet},
    ops::ControlFlow,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use arrow_array::{ArrayRef, Float64Array, RecordBatch, StringArray, UInt32Array};
use arrow_schema::{Schema, SchemaRef};

use super::{
    ColumnKind, Conventions, Data, Marks, Need, Piece, PieceSink, Reading, Role, cells,
    file::{self, File},
    hints::{Hint, hints},
    in_file,
    paths::{self, Member, Partition},
};
use crate::{
    base::{
        error::{Error, Result, refuse},
        text::quote,
    },
    data::{formula::Names, labels::date_part},
};

/// A table whose columns are known, and whose rows are still to be read.
pub(crate) struct Input {
    pub names: Vec<String>,
    pub learning: InferredConventions,
    hints: Vec<Hint>,
    marks: Marks,
    origin: Origin,
}

enum Origin {
    Batches(SchemaRef, Vec<RecordBatch>),
    Files { path: PathBuf, first: Box<File>, members: Vec<Member>, reading: Reading },
}

/// How a table writes numbers and dates: as the caller says, or else as its first rows of text show once they are read.
#[derive(Clone, Debug, Default)]
pub(crate) struct InferredConventions {
    given: Conventions,
    learnt: Arc<OnceLock<Conventions>>,
}

impl InferredConventions {
    pub fn conventions(&self) -> Conventions {
        self.learnt.get().copied().unwrap_or(self.given)
    }

    pub fn learn(&self, conventions: Conventions) {
        self.learnt.get_or_init(|| conventions);
    }
}

/// What is found out about a table while its rows are read.
#[derive(Default)]
pub(super) struct Findings {
    pub learning: InferredConventions,
    /// For the user.
    pub notes: Vec<String>,
    /// By column.
    pub short_years: HashMap<String, cells::ShortYears>,
}

impl Input {
    /// `wanted` are names that a text file's header is likely to hold.
    pub fn open(data: Data, wanted: &[&str], reading: &Reading) -> Result<Self> {
        let learning = InferredConventions { given: reading.conventions, ..InferredConventions::default() };
        let path = match data {
            Data::Path(path) => path,
            Data::Batches(schema, batches) => {
                let same = |batch: &RecordBatch| file::names(&batch.schema()) == file::names(&schema);
                if !batches.iter().all(|batch| Arc::ptr_eq(batch.schema_ref(), &schema) || same(batch)) {
                    refuse!("the batches do not all have the same columns");
                }
                return Ok(Self {
                    names: file::names(&schema),
                    learning,
                    hints: hints(&schema),
                    marks: reading.marks.clone(),
                    origin: Origin::Batches(schema, batches),
                });
            }
        };
        let members = paths::members(&path).map_err(in_file(&path))?;
        let first = File::open(&members[0].path, wanted, reading).map_err(in_file(&members[0].path))?;
        let (mut names, mut hints) = (first.names(), first.hints());
        // Of two folders with one key, the inner one counts.
        let partitions = &members[0].partitions;
        for Partition { key, .. } in partitions {
            if !names.contains(key) {
                names.push(key.clone());
                hints.push(
                    Hint::of(ColumnKind::Untyped)
                        .indexing(partitions.iter().all(|other| other.key != *key || other.above)),
                );
            }
        }
        Ok(Self {
            names,
            learning,
            hints,
            marks: reading.marks.clone(),
            origin: Origin::Files { path, first: first.into(), members, reading: reading.clone() },
        })
    }

    /// A table without rows, whose last so many columns are its index.
    pub fn of_names(names: &[String], indexes: usize) -> Self {
        let hints = (0..names.len()).map(|column| Hint::default().indexing(column + indexes >= names.len())).collect();
        Self {
            names: names.to_vec(),
            learning: InferredConventions::default(),
            hints,
            marks: Marks::default(),
            origin: Origin::Batches(Schema::empty().into(), Vec::new()),
        }
    }

    /// The same columns, to make a plan from once the rows have been read.
    pub fn without_rows(&self) -> Self {
        Self { learning: self.learning.clone(), hints: self.hints.clone(), ..Self::of_names(&self.names, 0) }
    }

    /// Whether a column holds lists or structs.
    pub fn is_nested(&self, column: usize) -> bool {
        self.hints[column].is_nested
    }

    pub fn kind(&self, column: usize) -> ColumnKind {
        self.hints[column].kind
    }

    /// The columns that are a pandas index. They are used only if the formula or an option names them.
    pub fn indexes(&self) -> impl Iterator<Item = usize> {
        // pandas stores an unnamed index under a generated column name.
        let is_index =
            |column: &usize| self.hints[*column].is_index || self.names[*column].starts_with("__index_level_");
        (0..self.names.len()).filter(is_index)
    }

    /// Like [`Self::scan`], until `sink` has had enough.
    pub fn scan_while(
        self,
        needs: &[Need],
        sink: &mut (dyn FnMut(Piece) -> Result<ControlFlow<()>> + Send),
    ) -> Result<ControlFlow<(), Vec<String>>> {
        // Readers stop only on an error, so return a placeholder error and discard it afterwards.
        let mut flow = ControlFlow::Continue(());
        let scanned = self.scan(needs, &mut |piece| {
            flow = sink(piece)?;
            flow.continue_value().ok_or(Error::Cancelled)
        });
        if flow.is_break() { Ok(ControlFlow::Break(())) } else { scanned.map(ControlFlow::Continue) }
    }

    /// Passes the table to `sink` in at least one piece, and returns notes for the user.
    pub fn scan(self, needs: &[Need], sink: PieceSink<'_>) -> Result<Vec<String>> {
        let kinds: Vec<ColumnKind> = needs.iter().map(|need| self.kind(need.column)).collect();
        let learning = self.learning.clone();
        let sink = &mut |mut piece: Piece| {
            for ((column, need), &kind) in piece.columns.iter_mut().zip(needs).zip(&kinds) {
                *column = self.marks.blank(column, need.role, kind)?;
                if let Role::Date(part) = need.role {
                    let about = |why: Error| why.about(format_args!("column {}", quote(&self.names[need.column])));
                    *column = date_part(column, part, kind, learning.conventions()).map_err(about)?;
                }
            }
            sink(piece)
        };
        let (path, first, members, reading) = match self.origin {
            Origin::Files { path, first, members, reading } => (path, first, members, reading),
            Origin::Batches(schema, batches) => {
                let empty = batches.is_empty().then(|| RecordBatch::new_empty(schema));
                let hints: Vec<&Hint> = needs.iter().map(|need| &self.hints[need.column]).collect();
                batches
                    .iter()
                    .chain(&empty)
                    .try_for_each(|batch| sink(plain(Piece::of(batch, needs), &hints, &kinds)?))?;
                return Ok(Vec::new());
            }
        };
        let names: Vec<&str> = needs.iter().map(|need| self.names[need.column].as_str()).collect();
        let table = Members {
            names: &names,
            needs,
            kinds: &kinds,
            low_memory: reading.memory.is_some(),
            text_keys: text_keys(&members, &self.marks),
        };
        let (mut first, mut rows, mut findings) =
            (Some(*first), 0, Findings { learning: self.learning, ..Findings::default() });
        for member in &members {
            let file = first.take().map_or_else(|| File::open(&member.path, &names, &reading), Ok);
            // Keep the sink's error apart, so that it is not prefixed with the file's name.
            let mut sunk = Ok(());
            let scanned = file.and_then(|file| {
                table.scan(file, member, &mut findings, &mut |piece| {
                    rows += piece.rows;
                    sunk = sink(piece);
                    if sunk.is_ok() { Ok(()) } else { Err(Error::Input(String::new())) }
                })
            });
            sunk?;
            scanned.map_err(in_file(&member.path))?;
        }
        if rows == 0 {
            return Err(in_file(&path)(Error::Input("it has a header but no rows".to_owned())));
        }
        // Report a row of totals once, however many files have one.
        findings.notes.truncate(1);
        Ok(findings.notes)
    }
}

fn plain(mut piece: Piece, hints: &[&Hint], kinds: &[ColumnKind]) -> Result<Piece> {
    for ((column, hint), &kind) in piece.columns.iter_mut().zip(hints).zip(kinds) {
        *column = hint.plain(column, kind)?;
    }
    Ok(piece)
}

/// The keys of `key=value` folders whose values are not all numbers.
fn text_keys<'a>(members: &'a [Member], marks: &Marks) -> HashSet<&'a str> {
    let is_missing = |value: &str| cells::is_missing(value.as_bytes()) || marks.has(value);
    let is_text = |value: &str| !is_missing(value) && !value.parse::<f64>().is_ok_and(f64::is_finite);
    let partitions = members.iter().flat_map(|member| &member.partitions);
    partitions
        .filter(|partition| partition.value.as_deref().is_some_and(is_text))
        .map(|partition| partition.key.as_str())
        .collect()
}

/// The columns to read from each file of a table.
struct Members<'a> {
    /// By need.
    names: &'a [&'a str],
    needs: &'a [Need],
    kinds: &'a [ColumnKind],
    low_memory: bool,
    text_keys: HashSet<&'a str>,
}

impl Members<'_> {
    /// Scans the columns wherever this file has them, or takes them from its folders.
    fn scan(&self, file: File, member: &Member, findings: &mut Findings, sink: PieceSink<'_>) -> Result<()> {
        let (names, all_hints) = (file.names(), file.hints());
        let names = Names::new(&names);
        let (mut own, mut kinds, mut constants) = (Vec::new(), Vec::new(), Vec::new());
        for (at, (name, need)) in self.names.iter().zip(self.needs).enumerate() {
            // Row names have a blank heading, and so has the column after a separator at the end of each line.
            let is_in_place = name.is_empty() && names.all.get(need.column).is_some_and(String::is_empty);
            let found = if is_in_place { Ok(need.column) } else { names.find(name) };
            match (found, member.partitions.iter().rfind(|partition| partition.key == *name)) {
                (Ok(column), partition) if partition.is_none() || names.all[column] == *name => {
                    own.push(Need { column, ..*need });
                    kinds.push(self.kinds[at]);
                }
                (_, Some(partition)) => constants.push((at, self.cell(partition, need.role))),
                (found, None) => return Err(Error::Input(found.err().unwrap_or_default())),
            }
        }
        if own.is_empty() {
            refuse!("none of its own columns is used");
        }
        let hints: Vec<&Hint> = own.iter().map(|need| &all_hints[need.column]).collect();
        file.scan(&own, self.low_memory, findings, &mut |piece| {
            let mut piece = plain(piece, &hints, &kinds)?;
            for (at, cell) in &constants {
                piece
                    .columns
                    .insert(*at, arrow_select::take::take(cell, &UInt32Array::from_value(0, piece.rows), None)?);
            }
            sink(piece)
        })
    }

    /// A folder's value, as a column of one row.
    fn cell(&self, Partition { key, value, .. }: &Partition, role: Role) -> ArrayRef {
        let value = value.as_deref().filter(|value| role.keeps_marks() || !cells::is_missing(value.as_bytes()));
        match role == Role::Value && !self.text_keys.contains(key.as_str()) {
            true => Arc::new(Float64Array::from(vec![value.and_then(|value| value.parse().ok())])),
            false => Arc::new(StringArray::from(vec![value])),
        }
    }
}
