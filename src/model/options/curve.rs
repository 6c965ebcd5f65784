//! The options of a curve: its parameters' starts and bounds.

use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};

use super::Options;
use crate::{
    base::{
        error::{Error, Result, refuse},
        message::{choice, opt},
        text::{first_few, quote},
    },
    data::{
        design::StartColumn,
        formula::{Parsed, ParsedCurve},
    },
    numeric::spec::{Curve, Family, Start},
};

/// Where the search for one parameter of a curve begins. It parses from a number or else a column's name.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(untagged)]
pub enum StartValue {
    /// The same in every group.
    Number(f64),
    /// A column that is constant in each group. A group in which it is missing has no start.
    Column(String),
}

impl FromStr for StartValue {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(text.parse().map_or_else(|_| Self::Column(text.to_owned()), Self::Number))
    }
}

/// Parses `name=value`.
#[cfg(feature = "cli")]
pub(super) fn assignment<T: FromStr>(text: &str) -> Result<(String, T)> {
    let parts = text.rsplit_once('=').filter(|(_, value)| !value.trim().is_empty());
    let parsed = parts.and_then(|(name, value)| Some((name.trim().to_owned(), value.trim().parse().ok()?)));
    parsed.ok_or_else(|| Error::Input("expected a name and its value, such as k=0.1".to_owned()))
}

/// JSON has no infinity, and an infinite bound is none.
pub(super) fn finite_bounds<S: Serializer>(bounds: &[(String, f64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(bounds.iter().filter(|(_, bound)| bound.is_finite()))
}

fn value_of<'a, T>(values: &'a [(String, T)], parameter: &str) -> Option<&'a T> {
    values.iter().find(|(name, _)| name.trim() == parameter).map(|(_, value)| value)
}

impl Options {
    pub(crate) fn parse<'a>(&self, formula: &'a str) -> Result<Parsed<'a>> {
        Parsed::new(formula, &self.parameters)
    }

    pub(super) fn bounds_of(&self, parameter: &str) -> [f64; 2] {
        [(&self.lower, f64::NEG_INFINITY), (&self.upper, f64::INFINITY)]
            .map(|(bounds, none)| value_of(bounds, parameter).copied().unwrap_or(none))
    }

    /// The starts that are columns, in the order of their option.
    pub(super) fn start_columns(&self) -> Vec<StartColumn> {
        let column = |(parameter, start): &(String, StartValue)| match start {
            StartValue::Number(_) => None,
            StartValue::Column(column) => Some(StartColumn {
                parameter: parameter.trim().to_owned(),
                column: column.clone(),
                bounds: self.bounds_of(parameter.trim()),
            }),
        };
        self.start.iter().filter_map(column).collect()
    }

    /// Refuses starts and bounds that do not suit the curve, starts that have none, and other kinds of model with it.
    pub(super) fn validate_curve(&self, curve: Option<&ParsedCurve>) -> Result<()> {
        if curve.is_none() && !self.start.is_empty() {
            refuse!("{} is for a curve, and needs {}", opt("start"), opt("parameters"));
        }
        let named: [(_, Vec<&str>); 3] = [
            ("start", self.start.iter().map(|own| own.0.trim()).collect()),
            ("lower", self.lower.iter().map(|own| own.0.trim()).collect()),
            ("upper", self.upper.iter().map(|own| own.0.trim()).collect()),
        ];
        for (option, names) in &named {
            for (at, name) in names.iter().enumerate() {
                if let Some(ParsedCurve { parameters, .. }) = curve
                    && !parameters.iter().any(|parameter| parameter == name)
                {
                    let known = first_few(parameters, 12);
                    refuse!("{}: there is no parameter {}; the parameters are {known}", opt(option), quote(name));
                } else if names[..at].contains(name) {
                    refuse!("{} names {} twice", opt(option), quote(name));
                }
            }
        }
        if curve.is_some() && self.family.is_some_and(|family| family != Family::Poisson) {
            let (family, poisson) = (opt("family"), choice("family", "poisson"));
            refuse!("a curve does not combine with this {}: it is fitted by least squares or {}", family, poisson);
        }
        curve.map_or(Ok(()), |curve| self.compile(curve).map(drop))
    }

    /// The curve with its starts and bounds.
    pub(super) fn compile(&self, parsed: &ParsedCurve) -> Result<Curve> {
        let mut curve = parsed.compile(&Vec::from_iter(0..parsed.width()), parsed.width())?;
        let columns = self.start_columns();
        for (at, parameter) in parsed.parameters.iter().enumerate() {
            [curve.lower[at], curve.upper[at]] = self.bounds_of(parameter);
            curve.starts[at] = match value_of(&self.start, parameter) {
                Some(&StartValue::Number(start)) => Start::Number(start),
                _ => columns.iter().position(|own| own.parameter == *parameter).map_or(Start::Search, Start::Column),
            };
            curve.check(at, &quote(parameter))?;
        }
        Ok(curve)
    }
}
