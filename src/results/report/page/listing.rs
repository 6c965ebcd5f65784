//! Some rows of a result table, each with its interval drawn on one scale.

use super::{names::NameParts, paragraph};
use crate::{
    numeric::fits::Status,
    results::report::{
        About,
        aggregate::{EstimateRow, Histogram, ListedRow, PValueKind},
        draw::{
            axis::{SIDE, Scale, svg},
            charts::path,
            text::{Rounding, count, number, p_value, setting},
        },
    },
};

/// In pixels, the least that `report.css` leaves for the whiskers.
const WHISKER_WIDTH: f64 = 200.0;

/// A column of numbers. One with the class `end` gives way to the whiskers on a narrow screen.
struct Column {
    heading: String,
    class: &'static str,
    cells: Vec<String>,
}

impl PValueKind {
    pub(super) fn name(self) -> &'static str {
        ["adjusted p", "family p", "permutation p", "p"][self as usize]
    }
}

pub(super) struct RowListing<'a> {
    pub about: &'a About,
    pub naming: NameParts<'a>,
    pub rows: Vec<&'a ListedRow>,
    /// Whether the estimates are of one thing, and so can share a scale.
    pub are_alike: bool,
    /// The row before which others are left out.
    pub gap: Option<usize>,
}

impl RowListing<'_> {
    pub fn table(&self) -> String {
        let (columns, scale) = (self.columns(), self.scale());
        let (ticks, grid) = scale.map(|scale| scale.labels(&scale.ticks(7.0, 0.0), WHISKER_WIDTH, "")).unzip();
        let drawn = |tag: &str, inside: Option<String>| {
            inside.map(|inside| format!(r#"<{tag} class="whisker"><div>{inside}</div></{tag}>"#)).unwrap_or_default()
        };
        let heading = |own: &Column| format!(r#"<th class="{}">{}</th>"#, own.class, own.heading);
        let (first, others) = (self.naming.heading(), columns.iter().map(heading).collect::<String>());
        let mut table =
            format!(r#"<thead><tr><th class="name">{first}</th>{others}{}</tr></thead>"#, drawn("th", ticks));
        let names = self.naming.names(&Vec::from_iter(self.rows.iter().map(|row| &row.name)));
        for (index, (ListedRow { figures, .. }, name)) in self.rows.iter().zip(names).enumerate() {
            let status = match figures.status {
                Some(Status::Ok) => String::new(),
                status => format!(r#" <span class="status">{}</span>"#, status.map_or("not_estimable", Status::name)),
            };
            let cell = |own: &Column| format!(r#"<td class="{}">{}</td>"#, own.class, own.cells[index]);
            table += &format!(
                r#"<tr{}><td class="name">{name}{status}</td>{}{}</tr>"#,
                if self.gap == Some(index) { r#" class="gap""# } else { "" },
                columns.iter().map(cell).collect::<String>(),
                drawn("td", scale.zip(grid.as_ref()).map(|(scale, grid)| self.whisker(figures, scale, grid))),
            );
        }
        let has = |pick: &dyn Fn(&EstimateRow) -> bool| self.rows.iter().any(|row| pick(&row.figures));
        let is_cut = |end: &f64| scale.is_some_and(|scale| !end.is_nan() && !scale.holds(*end));
        let level = setting(100.0 * self.about.level);
        let notes = [
            has(&|own| own.interval[0].is_finite())
                .then(|| format!("Low and high are the ends of {level}% intervals.")),
            has(&|own| own.interval.iter().any(is_cut)).then(|| "An arrow marks one that leaves the scale.".to_owned()),
            has(&|own| own.pooled.is_finite()).then(|| "The green dot is the pooled estimate.".to_owned()),
        ];
        format!(r#"<table class="listing">{table}</table>{}"#, paragraph("note", notes))
    }

    /// The columns in which at least one row has a value.
    fn columns(&self) -> Vec<Column> {
        let all = || self.rows.iter().map(|row| row.figures.estimate);
        let (ends, sizes) = (Scale::over(all()), Histogram::from_iter(all().map(f64::abs)).distribution());
        let digits = Rounding::between([ends.low, ends.high]).digits.max(4);
        let rounding = sizes.filter(|_| self.are_alike).map(|sizes| Rounding { size: sizes.quantile(0.5), digits });
        let shown = |value: f64| rounding.map_or_else(|| number(value, 4), |rounding| rounding.show(value));
        let column = |heading: &str, class, cell: &dyn Fn(&EstimateRow) -> String| Column {
            heading: heading.to_owned(),
            class,
            cells: self.rows.iter().map(|row| cell(&row.figures)).collect(),
        };
        let end = if self.are_alike { "end" } else { "" };
        let mut columns = vec![
            column("estimate", "", &|own| shown(own.estimate)),
            column("low", end, &|own| shown(own.interval[0])),
            column("high", end, &|own| shown(own.interval[1])),
            column("pooled", "", &|own| shown(own.pooled)),
            column("statistic", "", &|own| {
                if own.estimate.is_nan() { number(own.statistic, 4) } else { String::new() }
            }),
        ];
        columns.extend(
            PValueKind::ALL
                .into_iter()
                .rev()
                .map(|kind| column(kind.name(), "", &|own| p_value(own.p_values[kind as usize]))),
        );
        columns.push(column("rows", "", &|own| count(own.n as usize)));
        columns.retain(|column| column.cells.iter().any(|cell| !cell.is_empty()));
        columns
    }

    /// A scale that covers the estimates and their intervals, except intervals so wide that they would squeeze the
    /// others.
    fn scale(&self) -> Option<Scale> {
        let all = || self.rows.iter().map(|row| &row.figures).filter(|own| self.are_alike && self.is_drawn(own));
        all().next()?;
        let mut margins: Vec<f64> =
            all().map(|own| own.interval[1] - own.estimate).filter(|own| !own.is_nan()).collect();
        margins.sort_by(f64::total_cmp);
        let points = || all().flat_map(|own| [own.estimate, own.pooled]);
        let (inner, usual) = (Scale::over(points()), margins.get(margins.len() / 2).copied().unwrap_or(0.0));
        let reach = (2.0 * usual).max((inner.high - inner.low) / 4.0);
        let ends = all().flat_map(|own| own.interval).filter(|end| !end.is_nan());
        let outer = Scale::over(points().chain(ends.map(|end| end.max(inner.low - reach).min(inner.high + reach))));
        // Include zero in the scale, unless it is far from all intervals.
        let is_near = outer.low.max(-outer.high) < 2.0 * (outer.high - outer.low);
        Some(if is_near && !outer.holds(0.0) { Scale::over([outer.low, outer.high, 0.0]) } else { outer })
    }

    /// Whether a row's interval is drawn. An unusable estimate is not drawn beside usable ones, since it would dominate
    /// the scale.
    fn is_drawn(&self, figures: &EstimateRow) -> bool {
        figures.estimate.is_finite() && (figures.is_usable || self.rows.iter().all(|row| !row.figures.is_usable))
    }

    fn whisker(&self, figures: &EstimateRow, scale: Scale, grid: &[f64]) -> String {
        let vertical = |value: &f64| format!("M{} 0V{SIDE}", scale.at(*value));
        let mut marks = path("grid", &grid.iter().map(vertical).collect::<String>());
        marks.extend(scale.holds(0.0).then(|| path("zero", &vertical(&0.0))));
        if !self.is_drawn(figures) {
            return svg(&marks);
        }
        // The colour follows the p-value that decides, as in the volcano plot.
        let tone = match figures.p_values.iter().find(|p| !p.is_nan()) {
            None => "data",
            Some(p) if *p > self.about.alpha() => "rest",
            _ if figures.estimate < 0.0 => "below",
            _ => "above",
        };
        let [low, high] = figures.interval;
        if !low.is_nan() {
            let mut steps = format!("M{} 500H{}", scale.at(low), scale.at(high));
            steps += if scale.holds(low) { "" } else { "M20 350L0 500L20 650" };
            steps += if scale.holds(high) { "" } else { "M980 350L1000 500L980 650" };
            marks += &path(&format!("line {tone}"), &steps);
        }
        for (tone, value) in [(tone, figures.estimate), ("pooled", figures.pooled)] {
            marks.extend(
                value.is_finite().then(|| path(&format!("dots {tone}"), &format!("M{} 500h0", scale.at(value)))),
            );
        }
        svg(&marks)
    }
}
