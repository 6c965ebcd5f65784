//! Users' text and numbers as they stand in a message, and amounts as users write them.

/// Text that a terminal shows as it is, cut to about `most` characters.
pub(crate) fn printable(text: &str, most: usize) -> String {
    let mut shown = String::new();
    for (index, c) in text.chars().enumerate() {
        if index == most {
            return shown + "…";
        }
        // Beside the control characters, those that reverse the direction of what follows.
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Users' text for a message: in back quotes, cut short, and with no characters that a terminal obeys.
pub(crate) fn quote(text: &str) -> String {
    format!("`{}`", printable(text, 60))
}

/// The first of some names for a message, and how many are left out.
pub(crate) fn first_few(names: &[impl AsRef<str>], most: usize) -> String {
    let shown: Vec<String> = names.iter().take(most).map(|name| quote(name.as_ref())).collect();
    let more = if names.len() > most { format!(" and {} more", names.len() - most) } else { String::new() };
    shown.join(", ") + &more
}

/// The name that takes the fewest edits to become `wanted`, whatever its case.
pub(crate) fn nearest<'a>(wanted: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let wanted = wanted.trim().to_lowercase();
    known.into_iter().min_by_key(|known| strsim::osa_distance(&wanted, &known.trim().to_lowercase()))
}

/// A number rounded to some significant digits, or to a whole one if it has a few more.
pub(crate) fn significant(value: f64, digits: usize) -> String {
    let scientific = format!("{value:.*e}", digits - 1);
    let Some((mantissa, exponent)) = scientific.split_once('e') else { return scientific };
    let trimmed = |text: &str| {
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text.to_owned() }
    };
    match exponent.parse::<i32>() {
        Ok(exponent @ -4..=6) => trimmed(&format!("{value:.*}", (digits as i32 - 1 - exponent).max(0) as usize)),
        _ => format!("{}e{exponent}", trimmed(mantissa)),
    }
}

/// A count and its noun, which is in the plural unless the count prints as `1`.
pub(crate) fn with_noun(count: impl std::fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// An option's value as the user would have typed it, without the rounding error of arithmetic on it.
pub(crate) fn option_value(value: f64) -> String {
    significant(value, 10)
}

/// Splits `90d` into 90 and `d`.
pub(crate) fn quantity(text: &str) -> Option<(f64, String)> {
    let (number, length) = fast_float2::parse_partial::<f64, _>(text.trim()).ok()?;
    (number > 0.0 && number.is_finite()).then(|| (number, text.trim()[length..].trim().to_lowercase()))
}

/// A [`quantity`] of time in seconds.
pub(crate) fn seconds(number: f64, unit: &str) -> Option<f64> {
    Some(match unit {
        "ms" => number / 1000.0,
        "s" => number,
        "min" => number * 60.0,
        "h" => number * 3600.0,
        "d" => number * 86_400.0,
        "w" => number * 604_800.0,
        _ => return None,
    })
}

/// A [`quantity`] of calendar time in months, if it is a whole number of them.
pub(crate) fn months(number: f64, unit: &str) -> Option<u32> {
    let (_, length) = [("mo", 1.0), ("q", 3.0), ("y", 12.0)].into_iter().find(|(name, _)| *name == unit)?;
    whole(number * length)
}

/// A number as a count, if it is one.
pub(crate) fn whole(number: f64) -> Option<u32> {
    Some(number as u32).filter(|&count| f64::from(count) == number)
}
