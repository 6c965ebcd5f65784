//! The kinds of chart. Each says what it leaves out or cuts off.

use std::collections::BTreeSet;

use super::{
    axis::{Axis, SIDE, Scale, figure},
    text::{Rounding, count, counted, label, measure},
    time::timeline,
};
use crate::{
    base::error::Result,
    results::{
        report::{
            About, ExampleFit,
            aggregate::{Distribution, Dot, Histogram, PValueKind, Path, TopicStatistics, spelled},
        },
        tables::FittedPoint,
    },
};

/// Places values in a chart's square.
#[derive(Clone, Copy)]
struct Frame(Scale, Scale);

impl Frame {
    fn at(self, [x, y]: [f64; 2]) -> [i32; 2] {
        [self.0.at(x) as i32, (SIDE - self.1.at(y)) as i32]
    }

    /// Points that would hide each other are drawn once.
    fn dots(self, class: &str, points: impl Iterator<Item = [f64; 2]>) -> String {
        let mut taken = BTreeSet::new();
        let shown = points.map(|point| self.at(point)).filter(|[x, y]| taken.insert([x / 4, y / 8]));
        path(&format!("dots {class}"), &shown.map(|[x, y]| format!("M{x} {y}h0")).collect::<String>())
    }

    /// The steps of a line through some points.
    fn through(self, points: impl IntoIterator<Item = [f64; 2]>) -> String {
        let points: Vec<String> =
            points.into_iter().map(|point| self.at(point)).map(|[x, y]| format!("{x} {y}")).collect();
        format!("M{}h0", points.join(" "))
    }

    /// A line across the chart at a height, if that is in it.
    fn horizontal(self, class: &str, y: f64) -> String {
        if self.1.holds(y) { path(class, &self.through([[self.0.low, y], [self.0.high, y]])) } else { String::new() }
    }

    /// A vertical line at `x`, if that is in the chart.
    fn vertical(self, class: &str, x: f64) -> String {
        if self.0.holds(x) { path(class, &self.through([[x, self.1.low], [x, self.1.high]])) } else { String::new() }
    }
}

pub(crate) fn path(class: &str, steps: &str) -> String {
    if steps.is_empty() { String::new() } else { format!(r#"<path class="{class}" d="{steps}"/>"#) }
}

/// Equally wide bars, and the axis of their heights.
fn bars(counts: &[usize], noun: &str) -> (String, Axis) {
    let scale = Scale { low: 0.0, high: 1.05 * counts.iter().copied().fold(3, usize::max) as f64 };
    let width = SIDE / counts.len() as f64;
    let bar = |(index, &count): (usize, &usize)| {
        // Give every bar that is not empty a visible height.
        let height = scale.at(count as f64).max(10.0);
        format!("M{:.1} {SIDE}v-{height}h{:.1}v{height}z", (index as f64 + 0.06) * width, 0.88 * width)
    };
    let steps: String = counts.iter().enumerate().filter(|(_, count)| **count > 0).map(bar).collect();
    (path("bars", &steps), Axis::whole(scale, noun))
}

/// `across` says what the values are, and `noun` what is counted.
pub(crate) fn histogram(values: &Distribution, title: &str, [across, noun]: [&str; 2]) -> String {
    let (bulk, are_whole) = (values.bulk(), values.counts.iter().all(|own| own.0.fract() == 0.0 && own.0.abs() < 1e9));
    let padded = Scale::over(bulk);
    let most = (2.0 * (values.total as f64).sqrt()).clamp(20.0, 60.0);
    let step = padded.steps(most).next().unwrap_or(1.0).max(f64::from(u8::from(are_whole)));
    // Centre the bar on its value if each bar is one integer.
    let shift = if are_whole && step == 1.0 { 0.5 } else { 0.0 };
    let bin = |value: f64| ((value + shift) / step).floor();
    let [first, last] = bulk.map(|end| bin(end.clamp(padded.low, padded.high)));
    let (first, last) = (first - 1.0, last + 1.0);
    let scale = Scale { low: first * step - shift, high: (last + 1.0) * step - shift };
    let (mut counts, mut beyond) = (vec![0; (last - first) as usize + 1], 0);
    for &(value, count) in &values.counts {
        counts[(bin(value).clamp(first, last) - first) as usize] += count;
        beyond += if scale.holds(value) { 0 } else { count };
    }
    let [low, high] = values.ends.map(|end| measure(end, Rounding::between(bulk)));
    let note = format!("The outer bars include {} beyond the axis; all lie from {low} to {high}.", count(beyond));
    let ((marks, y), x) = (bars(&counts, noun), if are_whole { Axis::whole } else { Axis::new }(scale, across));
    let zero = if values.ends[0] < 0.0 { Frame(scale, y.scale).vertical("zero", 0.0) } else { String::new() };
    figure(title, [&x, &y], &(marks + &zero), if beyond > 0 { &note } else { "" })
}

pub(crate) fn p_values(spread: &TopicStatistics, about: &About) -> String {
    let ((marks, y), most) = (bars(&spread.p_values, "tests"), about.max_p.unwrap_or(1.0));
    let x = Axis::new(Scale { low: 0.0, high: most }, "p-value, not adjusted");
    let even = spread.p_values.iter().sum::<usize>() as f64 / spread.p_values.len() as f64;
    let marks = marks + &Frame(x.scale, y.scale).horizontal("guide", even);
    figure("p-values", [&x, &y], &marks, "With no effects, all would be near the dashes.")
}

/// Its points are coloured by whether they pass by one `kind` of p-value.
pub(crate) fn volcano(spread: &TopicStatistics, values: &Distribution, kind: PValueKind, alpha: f64) -> String {
    let mut dots: Vec<Dot> = spread.volcano.iter().flat_map(|layer| &layer.kept).copied().collect();
    let is_thinned = dots.len() < spread.rows;
    let listed = spread.hits.iter().chain(spread.lowest.iter()).chain(spread.highest.iter());
    dots.extend(listed.map(|own| Dot { estimate: own.figures.estimate, p_values: own.figures.p_values }));
    dots.retain(|dot| dot.estimate.is_finite());
    let passes = |dot: &Dot| dot.p_values[kind as usize] <= alpha;
    let point = |dot: &Dot| [dot.estimate, -dot.p_values[PValueKind::Plain as usize].max(1e-300).log10()];
    let hits = spread.hits.iter().map(|own| own.figures).filter(|own| own.p_values[kind as usize] <= alpha);
    let x = Axis::new(Scale::over(values.bulk().into_iter().chain(hits.map(|own| own.estimate))), "estimate");
    let y = Axis::new(
        Scale { low: 0.0, ..Scale::over(dots.iter().map(|dot| point(dot)[1]).chain([0.0, 2.0])) },
        "−log₁₀ p",
    );
    let frame = Frame(x.scale, y.scale);
    let layer = |class, pick: &dyn Fn(&Dot) -> bool| frame.dots(class, dots.iter().filter(|dot| pick(dot)).map(point));
    let marks = [
        frame.vertical("zero", 0.0),
        layer("rest", &|dot| !passes(dot)),
        layer("below", &|dot| passes(dot) && dot.estimate < 0.0),
        layer("above", &|dot| passes(dot) && dot.estimate >= 0.0),
    ];
    let is_cut = |dot: &Dot| !x.scale.holds(dot.estimate) || dot.p_values[PValueKind::Plain as usize] < 1e-300;
    let notes = [
        (true, "The significant ones are in colour."),
        (is_thinned, "Where points crowd, a sample is drawn."),
        (dots.iter().any(is_cut), "Those beyond an axis are at its end."),
    ];
    figure("Size against significance", [&x, &y], &marks.concat(), &sentences(&notes))
}

fn sentences(all: &[(bool, &str)]) -> String {
    all.iter().filter(|own| own.0).map(|own| own.1).collect::<Vec<_>>().join(" ")
}

/// How far pooling moves each estimate, towards their `mean`.
pub(crate) fn shrinkage(spread: &TopicStatistics, mean: f64) -> String {
    let fits = &spread.shrunk.kept;
    let bulk = |at: usize| Histogram::from_iter(fits.iter().map(|fit| fit[at])).distribution().map(|own| own.bulk());
    let x = Axis::new(Scale::over(bulk(0).into_iter().flatten()), "standard error");
    let y = Axis::new(Scale::over(bulk(1).into_iter().chain(bulk(2)).flatten()), "estimate");
    let frame = Frame(x.scale, y.scale);
    let moves: String =
        fits.iter().map(|&[error, own, pooled]| frame.through([[error, own], [error, pooled]])).collect();
    let dots = |class, at: usize| frame.dots(class, fits.iter().map(|fit| [fit[0], fit[at]]));
    let marks = [frame.horizontal("guide", mean), path("move", &moves), dots("rest", 1), dots("pooled", 2)];
    let sampled = format!("These are {} at random.", counted(fits.len(), "fit"));
    let notes = [
        (true, "Each moves from its own estimate, in grey, to the pooled one, in green."),
        (fits.len() < spread.shrunk.seen, &sampled),
        (
            fits.iter().any(|fit| !x.scale.holds(fit[0]) || !y.scale.holds(fit[1])),
            "Those beyond an axis are at its end.",
        ),
    ];
    figure("Shrinkage", [&x, &y], &marks.concat(), &sentences(&notes))
}

/// One estimate over time, in its band.
pub(crate) fn history(own: &Path, title: &str, about: &About) -> Result<String> {
    let (times, windows) = (own.times()?, &own.windows);
    let (x, places) = timeline(&times, about.time.as_deref().unwrap_or_default(), about.conventions)?;
    // The first few windows of an expanding fit would flatten the rest.
    let latest = windows[windows.len() - 1].estimate;
    let bulk = |values: Histogram| values.distribution().map_or([f64::NAN; 2], |values| values.bulk());
    let [low, high] = bulk(windows.iter().map(|window| window.estimate).collect());
    let margins: Histogram = windows.iter().map(|window| window.interval[1] - window.estimate).collect();
    let margin = margins.distribution().map_or(0.0, |margins| margins.quantile(0.75));
    let y = Axis::new(Scale::over([low - margin, high + margin, latest]), "estimate");

    let steps: Histogram = places.windows(2).map(|pair| pair[1] - pair[0]).filter(|step| *step > 0.0).collect();
    let gap =
        steps.distribution().map_or(0.0, |steps| 8.0 * steps.quantile(0.5)).max(0.02 * (x.scale.high - x.scale.low));
    let (frame, points) = (Frame(x.scale, y.scale), Vec::from_iter(places.iter().copied().zip(windows)));
    let (mut line, mut band, mut runs) = (String::new(), String::new(), 0);
    for run in points.chunk_by(|a, b| a.1.missed == b.1.missed && b.0 - a.0 <= gap) {
        line += &frame.through(run.iter().map(|(x, window)| [*x, window.estimate]));
        let edge = |end: usize| run.iter().map(move |(x, window)| [*x, window.interval[end]]);
        band.extend(about.has_errors.then(|| frame.through(edge(1).chain(edge(0).rev())) + "z"));
        runs += 1;
    }
    let last = frame.dots("last", [[places[places.len() - 1], latest]].into_iter());
    let marks = [path("band", &band), frame.horizontal("zero", 0.0), path("line", &line), last];

    let time = |row: usize| spelled(&times, row).map(|time| label(&time.unwrap_or_default()));
    let (first, last, latest) = (time(0)?, time(times.len() - 1)?, Rounding::between([low, high]).show(latest));
    let span = format!("Latest: <strong>{latest}</strong>, at {last}. {} since {first}.", counted(own.seen, "window"));
    let is_cut = |value: f64| !value.is_nan() && !y.scale.holds(value);
    let is_line_cut = windows.iter().any(|window| is_cut(window.estimate));
    let is_band_cut = windows.iter().any(|window| window.interval.into_iter().any(is_cut));
    let notes = [
        (true, span.as_str()),
        (windows.len() < own.seen, "Only their highs and lows are drawn."),
        (runs > 1, "The line breaks at gaps."),
        (is_line_cut, "The edge cuts off the line."),
        (is_band_cut, "The edge cuts off the band."),
    ];
    Ok(figure(title, [&x, &y], &marks.concat(), &sentences(&notes)))
}

/// A fit's rows beside its line, and its residuals.
pub(crate) fn rows(sample: &ExampleFit) -> String {
    let (name, slope) = (&sample.listed.name, sample.listed.figures.estimate);
    let (term, target) = (label(&name.term), label(&name.target));
    let chart = |title: &str, [across, up]: [&str; 2], line: &dyn Fn(&FittedPoint) -> [f64; 2]| {
        let mut lines: Vec<[f64; 2]> = sample.points.iter().map(line).collect();
        let dots: Vec<[f64; 2]> =
            lines.iter().zip(&sample.points).map(|([x, y], own)| [*x, y + own.residual]).collect();
        lines.sort_by(|a, b| a[0].total_cmp(&b[0]));
        let scale = |at: usize| Scale::over(dots.iter().chain(&lines).map(|point| point[at]));
        let frame = Frame(scale(0), scale(1));
        lines.dedup_by_key(|point| frame.at(*point)[0] / 10);
        let marks = frame.dots("data", dots.iter().copied()) + &path("line fit", &frame.through(lines));
        figure(title, [&Axis::new(frame.0, across), &Axis::new(frame.1, up)], &marks, "")
    };
    let data = match (&sample.only_variable, sample.centre) {
        (Some(variable), _) => chart("", [&label(variable), &target], &|point| [point.term, point.fitted]),
        (_, Some([x, y])) => chart("", [&term, &format!("{target}, all else at its mean")], &|point| {
            [point.term, y + slope * (point.term - x)]
        }),
        _ => chart("", ["fitted", &target], &|point| [point.fitted; 2]),
    };
    data + &chart("", ["fitted", "residual"], &|point| [point.fitted, 0.0])
}
