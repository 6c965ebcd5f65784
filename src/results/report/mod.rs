//! One page that sums up a model. It has no scripts, and loads nothing.

mod charts;
mod digest;
mod thinned;

use charts::Scale;
pub(crate) use digest::Digest;
use digest::{EXTREMES, Interval, Sample, Spread};

use crate::{
    base::text::{printable, significant},
    data::design::Roles,
    results::tables::Point,
};

/// Users' text, cut short and safe inside an element or an attribute.
fn text(text: &str) -> String {
    escaped(&printable(text, 80))
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;").replace('\'', "&#39;")
}

fn number(value: f64) -> String {
    if value.is_nan() { String::new() } else { significant(value, 4) }
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut sorted: Vec<f64> = values.iter().copied().filter(|value| value.is_finite()).collect();
    sorted.sort_unstable_by(f64::total_cmp);
    sorted
}

impl Digest {
    /// The page.
    pub fn page(&self, formula: &str, roles: &Roles) -> String {
        let formula = escaped(&printable(formula, 400));
        let by = if roles.by.is_empty() { String::new() } else { format!("By {}. ", text(&roles.by.join(", "))) };
        let more =
            if self.more_coefficients { " The model has more coefficients; the tables hold them all." } else { "" };
        let spreads: String = self.spreads.values().filter(|spread| spread.values.seen > 0).map(spread).collect();
        let samples: String =
            self.samples.kept.iter().map(|one| sample(one, roles.order.as_deref().unwrap_or_default())).collect();
        format!(
            r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{formula}</title><style>{style}</style></head><body>
<h1>{formula}</h1><p>{by}{summary}.</p>
<h2>Statuses and fit quality</h2>{quality}
<h2>Coefficients</h2><p>Each one's spread over the fits, and the lowest and highest with their {level}% intervals.{more}</p>{spreads}
<h2>A sample of the fits</h2><div class="{layout}">{samples}</div>
</body></html>
"#,
            style = include_str!("report.css"),
            summary = self.summary,
            quality = quality(self),
            level = significant(100.0 * self.level, 6),
            layout = if roles.windowed { "paths" } else { "pairs" },
        )
    }
}

fn quality(Digest { summary, r_squared, rows, measure, .. }: &Digest) -> String {
    let row = |(status, fits): (crate::numeric::fits::Status, usize)| {
        format!(
            "<tr><td>{}</td><td>{fits}</td><td>{:.1}%</td></tr>",
            status.name(),
            100.0 * fits as f64 / summary.fits() as f64
        )
    };
    format!(
        r#"<div class="row"><table><tr><th>status</th><th>fits</th><th>share</th></tr>{}<tr class="gap"><td>rows dropped</td><td>{}</td><td></td></tr></table>{}{}</div>"#,
        summary.statuses().map(row).collect::<String>(),
        summary.dropped_rows,
        charts::histogram(&sorted(&r_squared.kept), r_squared.seen, measure.unwrap_or("R squared")),
        charts::histogram(&sorted(&rows.kept), rows.seen, "usable rows"),
    )
}

fn spread(Spread { title, values, lowest, highest }: &Spread) -> String {
    let sorted = sorted(&values.kept);
    let quantile = |share: f64| {
        let at = share * (sorted.len() - 1) as f64;
        number(sorted[at as usize] * (1.0 - at.fract()) + sorted[at.ceil() as usize] * at.fract())
    };
    // With few fits the two ends overlap, and each fit is listed once.
    let shown: Vec<&Interval> =
        highest.iter().chain(lowest.iter().take(values.seen.saturating_sub(EXTREMES)).rev()).collect();
    let ends = shown.iter().flat_map(|one| [one.estimate, one.estimate - one.margin, one.estimate + one.margin]);
    let scale = Scale::new(ends, (0.0, 160.0));
    let row = |(index, one): (usize, &&Interval)| {
        let class = if index == EXTREMES && values.seen > 2 * EXTREMES { r#" class="gap""# } else { "" };
        let cells = [
            number(one.estimate),
            number(one.estimate - one.margin),
            number(one.estimate + one.margin),
            one.n.to_string(),
            charts::whisker(one, scale),
        ];
        format!("<tr{class}><td>{}</td><td>{}</td></tr>", text(&one.label), cells.join("</td><td>"))
    };
    format!(
        r#"<h3>{}</h3><p>Median {}; the middle 90% from {} to {}; {} estimates.</p><div class="row">{}<table><tr><th>fit</th><th>estimate</th><th>low</th><th>high</th><th>n</th><th></th></tr>{}</table></div>"#,
        text(title),
        quantile(0.5),
        quantile(0.05),
        quantile(0.95),
        values.seen,
        charts::histogram(&sorted, values.seen, "estimate"),
        shown.iter().enumerate().map(row).collect::<String>(),
    )
}

fn sample(sample: &Sample, order: &str) -> String {
    let (title, figures) = match sample {
        Sample::Paths { title, paths } => {
            (title, paths.iter().map(|(term, windows)| charts::path(windows, term, order)).collect())
        }
        Sample::Points { title, target, term, points } => {
            let pairs = |y: fn(&Point) -> f64| {
                points
                    .iter()
                    .map(|point| (if term.is_some() { point.term } else { point.fitted }, y(point)))
                    .collect::<Vec<_>>()
            };
            let across = term.as_deref().unwrap_or("fitted");
            let data = charts::scatter(
                &pairs(|point| point.fitted + point.residual),
                pairs(|point| point.fitted),
                [across, target],
            );
            (title, data + &charts::scatter(&pairs(|point| point.residual), pairs(|_| 0.0), [across, "residual"]))
        }
    };
    format!(r#"<section><h3>{}</h3><div class="row">{figures}</div></section>"#, text(title))
}
