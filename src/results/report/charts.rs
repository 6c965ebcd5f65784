//! Small charts as inline SVG. Their look is in `report.css`.

use super::{digest::Interval, text};
use crate::base::text::significant;

const WIDTH: f64 = 340.0;
const HEIGHT: f64 = 190.0;
const LEFT: f64 = 52.0;
const RIGHT: f64 = WIDTH - 14.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = HEIGHT - 38.0;
const BINS: usize = 36;

/// Maps values to pixels.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    low: f64,
    high: f64,
    pixels: (f64, f64),
}

impl Scale {
    /// Covers the finite ones among `values`.
    pub fn new(values: impl Iterator<Item = f64>, pixels: (f64, f64)) -> Self {
        let ends = values.filter(|value| value.is_finite()).fold(None, |ends, value| {
            Some(ends.map_or((value, value), |(low, high): (f64, f64)| (low.min(value), high.max(value))))
        });
        let (low, high) = ends.unwrap_or_default();
        let margin = if high > low { (high / 2.0 - low / 2.0) * 0.08 } else { low.abs().max(1.0) / 2.0 };
        Self { low: low - margin, high: high + margin, pixels }
    }

    /// Values outside land on the edge.
    pub fn at(self, value: f64) -> f64 {
        let share = ((value / 2.0 - self.low / 2.0) / (self.high / 2.0 - self.low / 2.0)).clamp(0.0, 1.0);
        (10.0 * (self.pixels.0 + share * (self.pixels.1 - self.pixels.0))).round() / 10.0
    }

    pub fn holds(self, value: f64) -> bool {
        (self.low..=self.high).contains(&value)
    }

    /// A few round values, with enough digits to tell them apart.
    fn ticks(self) -> Vec<(f64, String)> {
        let (span, size) = (self.high - self.low, self.low.abs().max(self.high.abs()));
        let digits = ((size / span).log10().ceil() as usize + 2).min(15);
        let rough = span / if digits > 6 { 2.0 } else { 5.0 };
        let power = 10.0_f64.powf(rough.log10().floor());
        let step = power * [1.0, 2.0, 5.0].into_iter().find(|step| step * power >= rough).unwrap_or(10.0);
        let ticks = (0..6)
            .map(|index| ((self.low / step).ceil() + f64::from(index)) * step + 0.0)
            .filter(|tick| self.holds(*tick));
        ticks.map(|tick| (self.at(tick), significant(tick, digits))).collect()
    }
}

fn across(values: impl Iterator<Item = f64>) -> Scale {
    Scale::new(values, (LEFT, RIGHT))
}

fn up(values: impl Iterator<Item = f64>) -> Scale {
    Scale::new(values, (BOTTOM, TOP))
}

fn figure(x_ticks: Vec<(f64, String)>, y: Scale, [x_title, y_title]: [&str; 2], marks: &str) -> String {
    let x_tick = |(at, label): (f64, String)| {
        let anchor = if at <= LEFT {
            "start"
        } else if at >= RIGHT {
            "end"
        } else {
            "middle"
        };
        format!(r#"<text x="{at}" y="{}" text-anchor="{anchor}">{}</text>"#, BOTTOM + 14.0, text(&label))
    };
    let y_tick = |(at, label): (f64, String)| {
        format!(
            r#"<path class="grid" d="M{LEFT} {at}H{RIGHT}"/><text x="{}" y="{}" text-anchor="end">{label}</text>"#,
            LEFT - 5.0,
            at + 3.5
        )
    };
    let ticks: String = x_ticks.into_iter().map(x_tick).chain(y.ticks().into_iter().map(y_tick)).collect();
    let (x_title, y_title) = (text(x_title), text(y_title));
    format!(
        r#"<figure><figcaption>{y_title}</figcaption><svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{y_title} by {x_title}">{ticks}<path class="axis" d="M{LEFT} {BOTTOM}H{RIGHT}"/>{marks}<text x="{}" y="{}" text-anchor="middle">{x_title}</text></svg></figure>"#,
        LEFT.midpoint(RIGHT),
        HEIGHT - 6.0
    )
}

/// `sorted` are finite, and stand for `total` values. Far outliers are counted in the outer bars,
/// so that they do not squeeze the rest.
pub(super) fn histogram(sorted: &[f64], total: usize, title: &str) -> String {
    let quantile =
        |share: f64| sorted.get((share * (sorted.len() as f64 - 1.0)).round() as usize).copied().unwrap_or(0.0);
    let reach = quantile(0.95) - quantile(0.05);
    let (low, high) = (quantile(0.0).max(quantile(0.05) - reach), quantile(1.0).min(quantile(0.95) + reach));
    let (x, width) = (across([low, high].into_iter()), (RIGHT - LEFT) / BINS as f64);
    let mut counts = [0.0; BINS];
    for &value in sorted {
        counts[(((x.at(value) - LEFT) / width) as usize).min(BINS - 1)] += total as f64 / sorted.len() as f64;
    }
    let y = Scale { low: 0.0, ..up(counts.into_iter().chain([0.0, 4.0])) };
    let bar = |(index, count): (usize, f64)| {
        let top = y.at(count).min(BOTTOM - 1.0);
        format!(
            r#"<rect class="bar" x="{:.1}" y="{top}" width="{:.1}" height="{:.1}"/>"#,
            LEFT + index as f64 * width,
            width - 1.0,
            BOTTOM - top
        )
    };
    let bars: String = counts.into_iter().enumerate().filter(|(_, count)| *count > 0.0).map(bar).collect();
    let clipped =
        if x.holds(quantile(0.0)) && x.holds(quantile(1.0)) { "" } else { " (the outer bars hold all beyond)" };
    figure(x.ticks(), y, [&format!("{title}{clipped}"), "fits"], &bars)
}

fn polyline(points: impl Iterator<Item = (f64, f64)>) -> String {
    let mut pen = 'M';
    let step = |(x, y): (f64, f64)| match std::mem::replace(&mut pen, if y.is_nan() { 'M' } else { 'L' }) {
        _ if y.is_nan() => String::new(),
        'M' => format!("M{x} {y}h0"),
        _ => format!("L{x} {y}"),
    };
    points.map(step).collect()
}

/// Points, and a line through the points of `line`.
pub(super) fn scatter(points: &[(f64, f64)], mut line: Vec<(f64, f64)>, titles: [&str; 2]) -> String {
    line.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (x, y) = (across(points.iter().map(|point| point.0)), up(points.iter().chain(&line).map(|point| point.1)));
    let dots: String = points.iter().map(|point| format!("M{} {}h0", x.at(point.0), y.at(point.1))).collect();
    let line = polyline(line.iter().map(|point| (x.at(point.0), y.at(point.1))));
    figure(x.ticks(), y, titles, &format!(r#"<path class="dots" d="{dots}"/><path class="line" d="{line}"/>"#))
}

/// One coefficient from window to window, in its band.
pub(super) fn path(windows: &[Interval], title: &str, order: &str) -> String {
    // The widest intervals, of the first few windows, would flatten the rest.
    let mut margins: Vec<f64> =
        windows.iter().map(|window| window.margin).filter(|margin| margin.is_finite()).collect();
    margins.sort_by(f64::total_cmp);
    let usual = margins.get(margins.len() / 2).copied().unwrap_or(0.0);
    let y = up(windows.iter().flat_map(|window| [window.estimate - usual, window.estimate + usual]));
    let x = Scale { low: 0.0, high: (windows.len() as f64 - 1.0).max(1.0), pixels: (LEFT, RIGHT) };
    let numbered: Vec<(f64, &Interval)> =
        windows.iter().enumerate().map(|(index, window)| (x.at(index as f64), window)).collect();
    let band = |run: &[(f64, &Interval)]| {
        let upper = run.iter().map(|(x, window)| (*x, y.at(window.estimate + window.margin)));
        polyline(upper.chain(run.iter().rev().map(|(x, window)| (*x, y.at(window.estimate - window.margin)))))
    };
    let bands: String = numbered.chunk_by(|a, b| a.1.margin.is_nan() == b.1.margin.is_nan()).map(band).collect();
    let line = polyline(numbered.iter().map(|(x, window)| (*x, y.at(window.estimate))));
    let ends = numbered.first().into_iter().chain(numbered.last()).map(|(x, window)| (*x, window.label.clone()));
    figure(
        ends.collect(),
        y,
        [order, title],
        &format!(r#"<path class="band" d="{bands}"/><path class="line" d="{line}"/>"#),
    )
}

/// One estimate with its interval, for a table's cell.
pub(super) fn whisker(interval: &Interval, scale: Scale) -> String {
    let zero =
        if scale.holds(0.0) { format!(r#"<path class="axis" d="M{} 0V16"/>"#, scale.at(0.0)) } else { String::new() };
    let line = polyline(
        [-1.0, 1.0]
            .into_iter()
            .map(|sign| (scale.at(interval.estimate + sign * interval.margin), 8.0))
            .filter(|end| !end.0.is_nan()),
    );
    format!(
        r#"<svg class="whisker" viewBox="0 0 160 16">{zero}<path class="line" d="{line}"/><path class="dots" d="M{} 8h0"/></svg>"#,
        scale.at(interval.estimate)
    )
}
