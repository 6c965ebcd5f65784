//! Messages are written with the command line's flags. Other callers hear of their own options.

use super::Options;
use crate::base::error::{Error, Result};

/// The options whose value a message may give, and those values.
const CHOICES: [(&str, &[&str]); 7] = [
    ("family", &["binomial"]),
    ("interval", &["confidence", "prediction"]),
    ("se", &["newey-west"]),
    ("device", &["cpu", "reference", "gpu"]),
    ("decimal", &["point", "comma"]),
    ("dates", &["dmy", "mdy"]),
    ("encoding", &["windows-1252", "utf-16"]),
];

impl Options {
    /// An outcome whose refusal names options as this caller writes them.
    pub(crate) fn worded<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(Error::Input(message)) => Err(Error::Input(self.word(&message))),
            other => other,
        }
    }

    /// The same for any message.
    pub(crate) fn word(&self, message: &str) -> String {
        if self.flags { message.to_owned() } else { as_fields(message) }
    }
}

/// Turns `--min-rows` into `` `min_rows` `` and `--dates dmy` into `` `dates="dmy"` ``. Users' text
/// stands in back quotes or on lines of its own, and stays.
fn as_fields(message: &str) -> String {
    let (first_line, others) = message.split_at(message.find('\n').unwrap_or(message.len()));
    let stretches = first_line.split('`').enumerate();
    let reworded = stretches.map(|(index, text)| if index % 2 == 0 { reword(text) } else { text.to_owned() });
    reworded.collect::<Vec<_>>().join("`") + others
}

fn reword(text: &str) -> String {
    let mut pieces = text.split("--");
    let mut out = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (name, rest) =
            piece.split_at(piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '-').unwrap_or(piece.len()));
        if name.is_empty() || !(out.is_empty() || out.ends_with(' ')) {
            out += &format!("--{piece}");
            continue;
        }
        let values = CHOICES.iter().find(|(option, _)| *option == name).map_or(&[][..], |(_, values)| values);
        out += &match values.iter().find_map(|value| Some((value, rest.strip_prefix(' ')?.strip_prefix(value)?))) {
            Some((value, rest)) => format!("`{name}=\"{value}\"`{rest}"),
            None => format!("`{}`{rest}", name.replace('-', "_")),
        };
    }
    out
}
