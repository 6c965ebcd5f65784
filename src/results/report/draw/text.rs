//! Users' text and numbers, as they stand in the page.

use crate::base::text::{option_value, printable, significant, with_noun};

/// Longer labels are cut, to their ends and the places where they differ from each other.
const MAX_CHARACTERS: usize = 48;

/// Any text, safe inside an element or an attribute.
pub(crate) fn escaped(text: &str) -> String {
    let text = printable(text, 600);
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;").replace('\'', "&#39;")
}

/// Labels that are shown together, so that each can be told from the others. One that runs from right to left
/// leaves its neighbours where they are.
pub(crate) fn labels(all: &[Option<&str>]) -> Vec<String> {
    let label = |text: &Option<&str>| match *text {
        None => r#"<span class="blank">(missing)</span>"#.to_owned(),
        Some("") => r#"<span class="blank">(empty)</span>"#.to_owned(),
        Some(text) => {
            let short = shortened(text, all);
            let title = if short == text { String::new() } else { format!(r#" title="{}""#, escaped(text)) };
            let quote = if text.trim() == text { "" } else { "&quot;" };
            format!("<bdi{title}>{quote}{}{quote}</bdi>", escaped(&short))
        }
    };
    all.iter().map(label).collect()
}

pub(crate) fn label(text: &str) -> String {
    labels(&[Some(text)]).concat()
}

fn shortened(text: &str, all: &[Option<&str>]) -> String {
    let length = text.chars().count();
    if length <= MAX_CHARACTERS {
        return text.to_owned();
    }
    let fork = |other: &&str| text.chars().zip(other.chars()).take_while(|(a, b)| a == b).count();
    let mut kept = vec![0..20, length - 14..length];
    kept.extend(all.iter().flatten().map(fork).map(|at| at.saturating_sub(6)..at + 8));
    let mut short = String::new();
    for (at, character) in text.chars().enumerate() {
        if kept.iter().any(|range| range.contains(&at)) {
            short.push(character);
        } else if !short.ends_with('…') {
            short.push('…');
        }
    }
    short
}

/// A number with so many significant digits, or nothing for NaN.
pub(crate) fn number(value: f64, digits: usize) -> String {
    let scientific = format!("{value:.*e}", digits - 1);
    let text = match scientific.split_once('e').and_then(|(_, exponent)| exponent.parse::<i32>().ok()) {
        _ if value.is_nan() => String::new(),
        _ if value == 0.0 => "0".to_owned(),
        Some(exponent @ -4..=6) => format!("{value:.*}", (digits as i32 - 1 - exponent).max(0) as usize),
        _ => scientific,
    };
    text.replace('-', "−")
}

/// Rounds a set of numbers to the same decimal place, unless that would cost one of them more than a digit.
#[derive(Clone, Copy)]
pub(crate) struct Rounding {
    /// A number of the usual size, and its digits.
    pub size: f64,
    pub digits: usize,
}

impl Rounding {
    /// With three digits, or as many as tell apart values between these two.
    pub fn between([low, high]: [f64; 2]) -> Self {
        let size = low.abs().max(high.abs());
        let lost = (size / (high - low)).log10();
        Self { size, digits: if lost.is_finite() { (lost.ceil() as usize + 2).clamp(3, 10) } else { 3 } }
    }

    pub fn show(self, value: f64) -> String {
        let more = (value.abs().log10().floor() - self.size.log10().floor()).clamp(-1.0, 1.0);
        number(value, self.digits.saturating_add_signed(more as isize))
    }
}

/// Formats a whole number as a count, and any other number by `rounding`.
pub(crate) fn measure(value: f64, rounding: Rounding) -> String {
    if value.fract() == 0.0 && (0.0..1e9).contains(&value) { count(value as usize) } else { rounding.show(value) }
}

/// An option's value, with a typographic minus sign.
pub(crate) fn setting(value: f64) -> String {
    option_value(value).replace('-', "−")
}

pub(crate) fn p_value(p: f64) -> String {
    match p {
        ..1e-300 => "&lt;1e−300".to_owned(),
        ..1e-4 => number(p, 2),
        ..1e-2 => significant(p, 2),
        _ => number(p, 3),
    }
}

/// With commas between the thousands.
pub(crate) fn count(count: usize) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", self::count(count / 1000), count % 1000) }
}

/// A count and its noun, in the plural where it must be.
pub(crate) fn counted(number: usize, noun: &str) -> String {
    with_noun(count(number), noun)
}

/// A percentage that is rounded to 0% or 100% only if it is exactly that.
pub(crate) fn percent(part: usize, whole: usize) -> String {
    match 100.0 * part as f64 / whole as f64 {
        _ if part == 0 => "0%".to_owned(),
        _ if part == whole => "100%".to_owned(),
        ..0.1 => "&lt;0.1%".to_owned(),
        99.9.. => "&gt;99.9%".to_owned(),
        percentage => format!("{percentage:.1}%"),
    }
}

/// `a`, `a and b`, or `a, b and c`.
pub(crate) fn listed(items: &[String]) -> String {
    match items {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        _ => items.concat(),
    }
}
