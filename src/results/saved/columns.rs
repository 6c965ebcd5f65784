//! The columns of a saved model, read from a file that may be damaged.

use arrow_array::{Array, Float64Array, Int64Array, ListArray, RecordBatch, StringArray, cast::AsArray};
use arrow_buffer::ScalarBuffer;
use arrow_schema::DataType;

use super::{FREEDOMS, PERMUTED, effects, file::damaged};
use crate::{
    base::{error::Result, text::quote},
    numeric::fits::{Record, Route, Status},
    results::tables::{read, read_floats, read_words},
};

/// A batch's columns, each of the type that it should have.
pub(super) struct SavedColumns {
    pub target: StringArray,
    status: StringArray,
    route: StringArray,
    n: Counts,
    n_dropped: Counts,
    n_clusters: Counts,
    rank: Counts,
    df_resid: Counts,
    /// As a [`Record`] has them.
    figures: Vec<ScalarBuffer<f64>>,
    lists: Vec<Lists>,
    /// The estimated degrees of freedom, which only some models have.
    freedoms: Lists,
    pub dependences: Lists,
    pub learnt: Lists,
    /// The permutation p-values, which only some models have.
    pub permuted: [Lists; 2],
    pub effects: [Lists; 2],
    pub random: [Lists; 3],
}

struct Counts(Int64Array);

impl Counts {
    fn get(&self, row: usize) -> Option<usize> {
        let count = self.0.is_valid(row).then(|| self.0.value(row))?;
        // Refuse an implausible count, so that sums of counts cannot overflow.
        (0..1 << 40).contains(&count).then_some(count as usize)
    }
}

/// A column of lists of numbers, if the batch has it.
pub(super) struct Lists(Option<(ListArray, Float64Array)>);

impl Lists {
    fn optional(batch: &RecordBatch, name: &str) -> Self {
        let lists = batch.column_by_name(name).and_then(|own| own.as_list_opt::<i32>());
        Self(lists.and_then(|lists| Some((lists.clone(), lists.values().as_primitive_opt()?.clone()))))
    }

    fn required(batch: &RecordBatch, name: &str) -> Result<Self> {
        let lists = Self::optional(batch, name);
        if lists.0.is_some() { Ok(lists) } else { Err(damaged(format_args!("it has no lists {}", quote(name)))) }
    }

    /// Empty if there is no such column.
    pub fn get(&self, row: usize) -> &[f64] {
        let Some((lists, values)) = &self.0 else { return &[] };
        &values.values()[lists.value_offsets()[row] as usize..lists.value_offsets()[row + 1] as usize]
    }
}

impl SavedColumns {
    pub fn new(batch: &RecordBatch) -> Result<Self> {
        let words = |name| read_words(batch, name).map_err(damaged);
        let counts =
            |name| read(batch, name, &DataType::Int64).map(|own| Counts(own.as_primitive().clone())).map_err(damaged);
        let figures = |name| read_floats(batch, name).map_err(damaged);
        Ok(Self {
            lists: Record::LISTS.into_iter().map(|name| Lists::required(batch, name)).collect::<Result<_>>()?,
            freedoms: Lists::optional(batch, FREEDOMS),
            dependences: Lists::required(batch, "dependences")?,
            learnt: Lists::required(batch, "learnt")?,
            permuted: PERMUTED.map(|name| Lists::optional(batch, name)),
            effects: effects::LISTS.map(|name| Lists::optional(batch, name)),
            random: effects::RANDOM_LISTS.map(|name| Lists::optional(batch, name)),
            target: words("target")?,
            status: words("status")?,
            route: words("route")?,
            n: counts("n")?,
            n_dropped: counts("n_dropped")?,
            n_clusters: counts("n_clusters")?,
            rank: counts("rank")?,
            df_resid: counts("df_resid")?,
            figures: Record::FIGURES.into_iter().map(figures).collect::<Result<_>>()?,
        })
    }

    /// The rows that a fit's group had, usable or not.
    pub fn group_rows(&self, row: usize) -> usize {
        self.n.get(row).unwrap_or(0) + self.n_dropped.get(row).unwrap_or(0)
    }

    pub fn record(&self, row: usize) -> Option<Record<'_>> {
        Some(Record {
            status: Status::named(self.status.value(row))?,
            route: Route::ALL.into_iter().find(|route| route.name() == self.route.value(row))?,
            n: self.n.get(row)?,
            clusters: self.n_clusters.get(row),
            rank: self.rank.get(row),
            df_resid: self.df_resid.get(row),
            figures: std::array::from_fn(|column| self.figures[column][row]),
            lists: std::array::from_fn(|column| self.lists[column].get(row)),
            freedoms: self.freedoms.get(row),
        })
    }
}
