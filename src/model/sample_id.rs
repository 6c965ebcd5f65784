//! Chooses the column of the data that names the samples of a matrix.

use std::{fs::File, io, path::Path};

use super::{
    Model,
    options::{Options, Settings},
};
use crate::{
    base::{
        error::{Error, Result, refuse},
        message::opt,
    },
    data::{
        design::Matrix,
        formula::Parsed,
        input::{Data, Input, in_file},
    },
};

impl Options {
    /// Names that the data's header is likely to hold.
    pub(super) fn wanted<'a>(&'a self, parsed: &'a Parsed<'_>, settings: &'a Settings) -> Vec<&'a str> {
        let is_column = |name: &&str| self.matrix.iter().all(|matrix| matrix.name() != Some(name));
        let kept = self.keep.iter().map(String::as_str);
        parsed.mentioned().filter(is_column).chain(settings.roles.columns()).chain(kept).collect()
    }

    /// The matrix whose header decides which column names the samples, unless `id` is given or no matrix has a header.
    fn matrix_to_match(&self) -> Option<&Matrix> {
        self.matrix.iter().find(|matrix| self.id.is_none() && matrix.names_its_samples())
    }

    /// The column of `data` that names the samples of the matrices, where `id` does not say and it is not the first.
    fn choose_id(&self, data: Data, formula: &str) -> Result<Option<String>> {
        let Some(matrix) = self.matrix_to_match() else { return Ok(None) };
        let find = || {
            let (settings, parsed) = (self.resolve(None)?, self.parse(formula)?);
            let input = Input::open(data, &self.wanted(&parsed, &settings), &settings.reading)?;
            matrix.sample_column(input, &settings.reading)
        };
        self.spelled(find())
    }

    /// The column that a fit of `data` would choose as `id`, for callers that convert only the columns that are used.
    #[cfg(feature = "internals")]
    pub fn sample_column(&self, data: Data, formula: &str) -> Result<Option<String>> {
        self.choose_id(data, formula)
    }
}

/// Chooses `id`, and calls `fit` with it. Choosing reads the data an extra time, so a pipe is first copied to a file.
pub(super) fn with_id(
    data: Data,
    formula: &str,
    options: Options,
    fit: impl FnOnce(Data, Options) -> Result<Model>,
) -> Result<Model> {
    if options.names.is_some() && !options.matrix.iter().any(Matrix::is_table) {
        refuse!("{} needs a {} that is a table", opt("names"), opt("matrix"));
    }
    if options.matrix_to_match().is_none() {
        return fit(data, options);
    }
    let settled = |data: Data| {
        let id = options.choose_id(data.clone(), formula)?;
        fit(data, Options { id, ..options.clone() })
    };
    match &data {
        Data::Path(path) if !data.is_rereadable() && data.files()?.len() == 1 => {
            let mut copy = tempfile::NamedTempFile::new()?;
            let unreadable = |why| in_file(path)(Error::Input(format!("cannot read it: {why}")));
            match path == Path::new("-") {
                true => io::copy(&mut io::stdin(), &mut copy)?,
                false => io::copy(&mut File::open(path).map_err(unreadable)?, &mut copy)?,
            };
            let stand_in = Data::from(copy.path());
            let name = stand_in.subject();
            let rename = |why: String| why.replace(&name, &data.subject());
            settled(stand_in).map_err(|why| match why {
                Error::Input(why) => Error::Input(rename(why)),
                Error::Unspelled(why) => why.map(rename).into(),
                other => other,
            })
        }
        _ => settled(data),
    }
}
