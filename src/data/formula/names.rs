//! Finding a column by its name.

use std::collections::HashMap;

use crate::base::text::{first_few, nearest, quote};

/// The columns of a table.
pub(crate) struct Names<'a> {
    pub all: &'a [String],
    by_loose_name: HashMap<String, Vec<usize>>,
}

/// A name without its case and surrounding spaces.
pub(crate) fn loose(name: &str) -> String {
    name.trim().to_lowercase()
}

impl<'a> Names<'a> {
    pub fn new(all: &'a [String]) -> Self {
        let mut by_loose_name: HashMap<String, Vec<usize>> = HashMap::new();
        for (column, name) in all.iter().enumerate() {
            by_loose_name.entry(loose(name)).or_default().push(column);
        }
        Self { all, by_loose_name }
    }

    /// Whether any column could be meant by `name`.
    pub fn has(&self, name: &str) -> bool {
        self.by_loose_name.contains_key(&loose(name))
    }

    /// The column with exactly this name or, failing that, the one that differs only in case or
    /// surrounding spaces. The error says why there is none.
    pub fn find(&self, name: &str) -> Result<usize, String> {
        let alike = self.by_loose_name.get(&loose(name)).map_or(&[][..], Vec::as_slice);
        let exact: Vec<usize> = alike.iter().copied().filter(|&column| self.all[column] == name).collect();
        match if exact.is_empty() { alike } else { &exact } {
            [column] => Ok(*column),
            [] => Err(format!("there is no column {}{}", quote(name), self.suggestion(name))),
            [first, second, ..] => {
                Err(format!("columns {} and {} are both named {}; rename one", first + 1, second + 1, quote(name)))
            }
        }
    }

    fn suggestion(&self, name: &str) -> String {
        let Some(nearest) = nearest(name, self.all.iter().map(String::as_str)) else {
            return "; the table has no columns".to_owned();
        };
        format!("; the nearest is {}. The columns are {}", quote(nearest), first_few(self.all, 12))
    }
}
