//! What the page says: first the answer and how it was found, then each term, then the fits behind them.

mod fits;
mod listing;
mod names;
mod overview;
mod topic;

use super::{
    Report,
    draw::text::{count, counted, escaped, setting},
};
use crate::base::error::Result;

impl Report<'_> {
    pub fn page(&self) -> Result<String> {
        let fact = |(subject, text): &(&str, String)| format!("<dt>{subject}</dt><dd>{}</dd>", escaped(text));
        let notices: String = self.notices().iter().map(|text| format!(r#"<p class="notice">{text}</p>"#)).collect();
        Ok(format!(
            r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{formula}</title><style>{style}</style></head><body>
<header><h1>{formula}</h1><p>{headline}</p></header>{notices}
<div class="top">{overview}<section class="card"><h2>How it was fitted</h2><dl>{method}</dl></section></div>
{topics}
{statuses}{quality}{samples}
<footer>Made by manyfit {version}. The result tables hold every figure in full.</footer>
</body></html>
"#,
            formula = escaped(&self.about.formula),
            style = include_str!("report.css"),
            headline = self.headline(),
            overview = self.overview(),
            method = self.about.method.iter().map(fact).collect::<String>(),
            topics = self.sections()?,
            statuses = self.statuses(),
            quality = self.quality(),
            samples = self.samples(),
            version = env!("CARGO_PKG_VERSION"),
        ))
    }

    /// The warnings that are shown above all results.
    fn notices(&self) -> Vec<String> {
        let mut notices = Vec::from_iter(self.failure());
        if let Some(most) = self.about.max_p {
            let (most, fits) = (setting(most), counted(self.summary.fits(), "fit"));
            let rows = self.tests.as_ref().unwrap_or(&self.coefficients).rows;
            notices.push(match rows {
                0 => format!("None of the tests in {fits} has a p-value up to {most}, so none is listed."),
                _ => format!(
                    "Of the tests in {fits}, only the {} with a p-value up to {most} {} listed, here as in the table. \
                     The others are in no chart or median, and these were picked for being far from zero.",
                    count(rows),
                    if rows == 1 { "is" } else { "are" },
                ),
            });
        }
        let sentence = |note: &String| {
            let mut characters = note.chars();
            escaped(
                &(characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).collect::<String>()
                    + "."),
            )
        };
        notices.extend(self.summary.advice.iter().chain(&self.summary.notes).map(sentence));
        notices
    }
}

/// A paragraph of sentences, or nothing.
fn paragraph(class: &str, sentences: impl IntoIterator<Item = Option<String>>) -> String {
    let sentences: Vec<String> = sentences.into_iter().flatten().collect();
    if sentences.is_empty() { String::new() } else { format!(r#"<p class="{class}">{}</p>"#, sentences.join(" ")) }
}
