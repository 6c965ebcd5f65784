//! Saves a model, and opens one again.

use std::{io::Write, path::Path, sync::Arc};

use super::{
    Fitted, Model, Origin, Output, Storage,
    options::{Options, Settings},
};
use crate::{
    base::error::{Error, Result},
    data::{
        design::{Plan, Roles},
        groups::Groups,
        input::{Input, in_file},
    },
    results::{
        output::Destination,
        saved::{self, Header, SavedFile},
        tables::{Chunks, Table},
    },
};

impl Model {
    /// Saves the fits as one Parquet file, which holds none of the rows. An earlier file is replaced only on success.
    ///
    /// ```
    /// use manyfit::{Model, Options};
    ///
    /// let model = manyfit::fit("examples/sales.csv", "log(units) ~ log(price)", &Options::by(["store"]))?;
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("model.parquet");
    /// model.save(&path)?;
    /// assert_eq!(Model::load(&path)?.predict("examples/sales.csv")?, model.predict("examples/sales.csv")?);
    /// # Ok::<(), manyfit::Error>(())
    /// ```
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let destination = Destination::new(path.as_ref(), &self.origin.files)?;
        self.save_to(destination.writer()).and_then(|()| destination.commit())
    }

    /// Writes what [`Self::save`] would. `out` needs no buffer.
    pub fn save_to(&self, mut out: impl Write + Send) -> Result<()> {
        let mut save = |chunks: Chunks<'_>| {
            let (plan, prior, outcomes) = match &*self.storage {
                Storage::InMemory(fitted) => {
                    (&fitted.design.plan, fitted.prior, fitted.design.plan.roles.outcomes.clone())
                }
                Storage::Spilled(large) => (&large.plan, large.prior()?, large.outcomes()?),
            };
            let quantities = match &*self.storage {
                Storage::InMemory(fitted) => fitted.design.values.quantities.clone(),
                Storage::Spilled(large) => large.quantities(),
            };
            let mut header = Header::new(
                self.formula(),
                self.columns(),
                Options { prior, outcomes, ..self.options.clone() }.stored(),
                plan,
                &quantities,
            );
            header.grid.clone_from(&self.origin.grid);
            saved::save(chunks, &header, &mut out, &self.settings.reading.limit())
        };
        self.emit(Output::Table(Table::Records), &mut save).map(drop)
    }

    /// The same fits, which are saved with a description of the grid whose cells their groups are.
    #[cfg(feature = "internals")]
    pub fn with_grid(&self, grid: serde_json::Value) -> Self {
        Self { origin: Origin { grid: Some(grid), ..Origin::clone(&self.origin) }.into(), ..self.clone() }
    }

    /// What [`Self::with_grid`] was given before it was saved.
    #[cfg(feature = "internals")]
    pub fn grid(&self) -> Option<&serde_json::Value> {
        self.origin.grid.as_ref()
    }

    /// Opens a saved model. It predicts, and makes every table that needs none of the rows that were fitted.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (path, defaults) = (path.as_ref(), Options::default());
        let model = SavedFile::open(path).and_then(|file| Saved::new(file, Options::clone)?.model());
        defaults.spelled(model.map_err(in_file(path)))
    }

    /// The same for what [`Self::save_to`] wrote.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Options::default()
            .spelled(SavedFile::of_bytes(bytes).and_then(|file| Saved::new(file, Options::clone)?.model()))
    }

    /// Writes as one the saved models of a table's parts, of which there is at least one.
    #[cfg(feature = "internals")]
    pub fn join(parts: impl Iterator<Item = Result<Vec<u8>>> + Send, out: impl Write + Send) -> Result<()> {
        Options::default().spelled(Self::join_parts(parts, out))
    }

    fn join_parts(mut parts: impl Iterator<Item = Result<Vec<u8>>> + Send, mut out: impl Write + Send) -> Result<()> {
        let first = Saved::new(SavedFile::of_bytes(parts.next().transpose()?.unwrap_or_default())?, Options::clone)?;
        let (schema, header) =
            (arrow_schema::Schema::new(first.file.schema().fields().clone()), first.file.header.clone());
        let rows =
            |file: Result<SavedFile>| match file.and_then(|file| file.batches(file.schema().fields().len(), None)) {
                Ok(batches) => batches.into_iter().filter(|batch| batch.num_rows() > 0).map(Ok).collect(),
                Err(error) => vec![Err(error)],
            };
        let batches = [Ok(first.file)].into_iter().chain(parts.map(|bytes| SavedFile::of_bytes(bytes?))).flat_map(rows);

        saved::save(Chunks::of(schema.into(), batches), &header, &mut out, &first.settings.reading.limit())
    }
}

impl Options {
    /// The options that a saved model stores. Defaults are left out, so that an older release can open a model that
    /// uses no newer option.
    fn stored(&self) -> serde_json::Map<String, serde_json::Value> {
        let (own, defaults) = (serde_json::json!(self), serde_json::json!(Self::default()));
        own.as_object()
            .into_iter()
            .flatten()
            .filter(|(name, value)| defaults[name] != **value)
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect()
    }
}

/// A saved model whose fits have not been read.
struct Saved {
    file: SavedFile,
    options: Options,
    settings: Arc<Settings>,
    plan: Plan,
}

impl Saved {
    /// `adapt` gives the options to use, from those that it was saved with.
    fn new(file: SavedFile, adapt: impl FnOnce(&Options) -> Options) -> Result<Self> {
        let header = &file.header;
        let stored = serde_json::from_value(header.options.clone().into()).map_err(|why| {
            let why = crate::base::text::printable(&why.to_string(), 80);
            Error::Input(format!("it was saved with an option that only a newer manyfit has ({why})"))
        })?;
        let options = adapt(&stored);
        let parsed = options.parse(&header.formula)?;
        let settings = options.resolve(Some(&parsed))?.for_table(Table::Records);
        let roles = Roles { matrices: header.matrices(), ..settings.roles.clone() };
        options.validate_formula(&parsed)?;
        let mut plan = Plan::new(&parsed, &roles, &Input::of_names(&header.columns, 0))?;
        header.apply_to(&mut plan);
        // Its fits need not have every level that is named.
        plan.roles.partial = true;
        Ok(Self { file, options, settings, plan })
    }

    /// The fits of the `wanted` among `all` its groups.
    fn fitted(&self, all: &Groups, wanted: &[usize]) -> Result<Fitted> {
        let (settings, fits) = (&self.settings, wanted.len() * self.plan.formula.targets.len());
        settings
            .reading
            .limit()
            .require(fits.saturating_mul(self.file.row_bytes()), || format!("{fits} of its fits"))?;
        let restored = self.file.restore(
            self.plan.clone(),
            all,
            wanted,
            (&settings.spec, settings.moderation.given()),
            &settings.progress,
        )?;
        Ok(Fitted::of(restored, settings))
    }

    fn model(self) -> Result<Model> {
        let all = self.file.groups(&self.plan, true)?;
        let storage = Storage::InMemory(self.fitted(&all, &Vec::from_iter(0..all.len()))?.into());
        let Header { formula, columns, grid, .. } = self.file.header;
        Ok(Model::new(Origin { formula, columns, files: Vec::new(), grid }, self.options, self.settings, storage))
    }
}

/// Writes a table of fitted values for new data, and reads only those of a saved model's fits that it needs.
/// `adapt` gives the options to use, from those that it was saved with.
#[cfg(feature = "cli")]
pub(crate) fn predict_saved(
    path: &Path,
    adapt: impl FnOnce(&Options) -> Options,
    data: crate::data::input::Data,
    table: Table,
    format: crate::results::output::Format,
    out: &mut (dyn Write + Send),
) -> Result<crate::results::summary::Summary> {
    use super::predict::{self, NewData};

    let saved = Saved::new(SavedFile::open(path).map_err(in_file(path))?, adapt)?;
    saved.options.validate_table(table, &saved.settings.spec)?;
    let settings = saved.settings.for_table(table);
    let keys = saved.file.key_bytes(saved.plan.keys.len());
    settings.reading.limit().require(keys, || "the keys of the saved model".to_owned())?;
    let all = saved.file.groups(&saved.plan, false).map_err(in_file(path))?;
    let new = NewData::read(data, &saved.fitted(&all, &[]).map_err(in_file(path))?.design, table, &settings)?;
    let mut wanted: Vec<usize> =
        all.find(&new.groups()?)?.into_iter().flatten().map(|found| found.code as usize).collect();
    wanted.sort_unstable();
    wanted.dedup();
    let mut fitted = saved.fitted(&all, &wanted).map_err(in_file(path))?;
    fitted.summary = Default::default();
    let for_each_part = |visit: predict::Visitor<'_>| visit(Some(&fitted)).map(|()| Vec::new());
    predict::emit(&for_each_part, &|_| Ok(new.clone()), table, &settings, &mut |chunks| {
        super::write(chunks, format, out, &settings)
    })
}
