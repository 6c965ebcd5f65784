//! Where values lie in a chart, and tick labels that keep clear of each other.

use super::text::escaped;
use crate::base::text::significant;

/// A chart's marks lie in a square of this side, which is stretched to fit.
pub(crate) const SIDE: f64 = 1000.0;

/// In pixels: the least width of a chart, and of one that `report.css` counts as wide.
const WIDTHS: [f64; 2] = [270.0, 460.0];

/// In pixels: a label's widest digit, the space between labels, and the margin that they may reach into.
const CHARACTER: f64 = 7.4;
const SPACE: f64 = 12.0;
const MARGIN: f64 = 16.0;

/// Differences of larger values could overflow.
const LARGEST: f64 = 1e307;

#[derive(Clone, Copy)]
pub(crate) struct Scale {
    pub low: f64,
    pub high: f64,
}

/// A value with its label.
pub(crate) type Tick = (f64, String);

impl Scale {
    /// Covers the finite ones among `values`, with a little room.
    pub fn over(values: impl IntoIterator<Item = f64>) -> Self {
        let finite = values.into_iter().filter(|value| value.is_finite()).map(|value| value.clamp(-LARGEST, LARGEST));
        let ends = finite.map(|value| [value; 2]).reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])]);
        let [low, high] = ends.unwrap_or_default();
        let size = low.abs().max(high.abs());
        // Values that differ only by rounding are one.
        let room = match () {
            _ if size < 1.0 / LARGEST => 1.0,
            _ if high - low > 1e-13 * size => 0.04 * (high - low),
            _ => size / 2.0,
        };
        Self { low: low - room, high: high + room }
    }

    /// From 0 to [`SIDE`]. Values outside land on the edge.
    pub fn at(self, value: f64) -> f64 {
        (SIDE * ((value - self.low) / (self.high - self.low)).clamp(0.0, 1.0)).round()
    }

    pub fn holds(self, value: f64) -> bool {
        (self.low..=self.high).contains(&value)
    }

    /// Round step sizes, from the smallest that cuts the range into at most `parts` parts.
    pub fn steps(self, parts: f64) -> impl Iterator<Item = f64> {
        let least = (self.high - self.low) / parts;
        let power = least.log10().floor().max(-308.0) as i32;
        let steps = (power..power + 3).flat_map(|power| [1.0, 2.0, 5.0].map(|step| step * 10.0_f64.powi(power)));
        steps.filter(move |step| *step >= least)
    }

    /// Sets of round ticks, each sparser than the last. No step is under `least`.
    pub fn ticks(self, parts: f64, least: f64) -> Vec<Vec<Tick>> {
        let size = self.low.abs().max(self.high.abs());
        let ticks = |step: f64| {
            let digits = ((size / step).log10().max(0.0) as usize + 2).min(16);
            let values = (0..=parts as u32).map(|index| ((self.low / step).ceil() + f64::from(index)) * step + 0.0);
            let values = values.filter(|value| *value <= self.high + 1e-9 * step);
            values.map(|value| (value, significant(value, digits).replace('-', "−"))).collect()
        };
        self.steps(parts).filter(|step| *step >= least).map(ticks).collect()
    }

    /// The first of `sets` whose labels have room in so many pixels, less any that would stick out at the ends. If
    /// none has, one label.
    fn fitting(self, sets: &[Vec<Tick>], pixels: f64) -> Vec<&Tick> {
        let reach = |(value, label): &Tick| {
            let (middle, half) = (self.at(*value) / SIDE * pixels, width(label) / 2.0);
            [middle - half, middle + half]
        };
        let is_inside = |tick: &&Tick| reach(tick)[0] >= -MARGIN && reach(tick)[1] <= pixels + MARGIN;
        let middle = sets.first().and_then(|set| set.get(set.len() / 2));
        let mut sets = sets.iter().map(|set| set.iter().filter(is_inside).collect::<Vec<_>>());
        let is_clear = |set: &Vec<&Tick>| set.windows(2).all(|pair| reach(pair[0])[1] + SPACE <= reach(pair[1])[0]);
        sets.find(|set| !set.is_empty() && is_clear(set)).unwrap_or(Vec::from_iter(middle))
    }

    /// The labels along a line of at least so many pixels, and the values that they mark.
    pub fn labels(self, sets: &[Vec<Tick>], pixels: f64, class: &str) -> (String, Vec<f64>) {
        let ticks = self.fitting(sets, pixels);
        let span = |(value, label): &&Tick| {
            format!(r#"<span style="left:{}%">{}</span>"#, self.at(*value) / 10.0, escaped(label))
        };
        let spans: String = ticks.iter().map(span).collect();
        (format!(r#"<div class="ticks {class}">{spans}</div>"#), ticks.iter().map(|tick| tick.0).collect())
    }
}

fn width(label: &str) -> f64 {
    // Other scripts may have square characters.
    label.chars().map(|character| if character.is_ascii() || character == '−' { CHARACTER } else { 13.0 }).sum()
}

pub(crate) struct Axis {
    pub scale: Scale,
    /// Sets of ticks to choose from, the densest first.
    pub ticks: Vec<Vec<Tick>>,
    /// As HTML.
    pub title: String,
}

impl Axis {
    pub fn new(scale: Scale, title: &str) -> Self {
        Self { scale, ticks: scale.ticks(9.0, 0.0), title: title.to_owned() }
    }

    /// An axis with ticks only at whole numbers.
    pub fn whole(scale: Scale, title: &str) -> Self {
        Self { scale, ticks: scale.ticks(9.0, 1.0), title: title.to_owned() }
    }
}

/// A chart. Its `marks` are SVG, and its title and `note` are HTML.
pub(crate) fn figure(title: &str, [x, y]: [&Axis; 2], marks: &str, note: &str) -> String {
    let levels = y.ticks.iter().find(|set| set.len() <= 6).map_or(&[][..], Vec::as_slice);
    let gutter = (levels.iter().map(|tick| width(&tick.1)).fold(MARGIN, f64::max) + 8.0).ceil();
    let (mut grid, mut labels) = (String::new(), String::new());
    for (value, label) in levels {
        let top = SIDE - y.scale.at(*value);
        grid += &format!("M0 {top}H{SIDE}");
        labels += &format!(r#"<span style="top:{}%">{label}</span>"#, top / 10.0);
    }
    let along = |(pixels, class): (f64, &str)| x.scale.labels(&x.ticks, pixels - gutter - MARGIN, class).0;
    let ticks: String = WIDTHS.into_iter().zip(["narrow", "wide"]).map(along).collect();
    let note = if note.is_empty() { String::new() } else { format!(r#"<p class="note">{note}</p>"#) };
    format!(
        r#"<figure><figcaption>{title}</figcaption><div class="up">{}</div><div class="plot" style="margin-left:{gutter}px">{}<div class="levels">{labels}</div>{ticks}</div><div class="across">{}</div>{note}</figure>"#,
        y.title,
        svg(&format!(r#"<path class="grid" d="{grid}"/>{marks}"#)),
        x.title,
    )
}

pub(crate) fn svg(marks: &str) -> String {
    format!(r#"<svg viewBox="0 0 {SIDE} {SIDE}" preserveAspectRatio="none" aria-hidden="true">{marks}</svg>"#)
}
