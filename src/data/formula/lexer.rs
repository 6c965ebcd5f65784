//! The tokens of a formula: operators, names and quoted text. Every error points at its position.

use std::ops::Range;

use crate::base::{
    error::{Error, Result},
    message::{Spell, message},
};

/// The deepest nesting of brackets and arithmetic; recursion must stay within any thread's stack.
const MAX_DEPTH: usize = 200;

/// The most operators in a hypothesis, which may be a sum over all of a fit's coefficients.
const MAX_LINKS: usize = 4096;

/// Given a place in a hypothesis, the length of the coefficient's name that stands there, if one does.
pub(crate) type FindCoefficient<'a> = &'a dyn Fn(usize) -> Result<Option<usize>>;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Name {
    pub text: String,
    pub span: Range<usize>,
    /// Whether `*` and `?` in it are wildcards.
    pub pattern: bool,
    /// What it stands for if no column has exactly this name.
    pub constant: Option<f64>,
}

/// An error that shows the formula with a mark under `span`.
pub(super) fn error_at(text: &str, span: Range<usize>, why: impl Spell) -> Error {
    const CONTEXT: usize = 60;
    let plain = |part: &str| part.chars().map(|c| if c.is_control() { ' ' } else { c }).collect::<Vec<_>>();
    let (before, rest) = (plain(&text[..span.start]), plain(&text[span.start..]));
    let before: String = before[before.len().saturating_sub(CONTEXT)..].iter().collect();
    let rest: String = rest.iter().take(CONTEXT).collect();
    let marks = "^".repeat(text[span].chars().count().clamp(1, CONTEXT));
    message!("{}\n  {before}{rest}\n  {}{marks}", why, " ".repeat(before.chars().count())).into()
}

pub(super) struct Parser<'a> {
    pub text: &'a str,
    pub at: usize,
    pub depth: usize,
    pub in_targets: bool,
    /// The candidates of the first `each(...)`.
    pub listing: Option<super::each::CandidateList>,
    /// On the right side of a curve, its parameters so far.
    pub parameters: Option<Vec<String>>,
    /// In a hypothesis, whose names are not those of columns.
    pub coefficient: Option<FindCoefficient<'a>>,
    /// The operators so far.
    pub links: usize,
    /// Whether it has met a random term.
    pub has_random: bool,
}

pub(crate) fn is_name_part(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '.'
}

fn leading(text: &str, wanted: impl Fn(char) -> bool) -> &str {
    &text[..text.find(|c| !wanted(c)).unwrap_or(text.len())]
}

/// Whether a `*` before this text is a wildcard, since nothing follows that it could multiply.
fn ends_pattern(after: &str) -> bool {
    let mut next = after.trim_start().chars();
    match next.next() {
        Some('+' | '-') => next.next().is_none_or(char::is_whitespace),
        Some('*') => !after.starts_with('*'),
        Some('!') => next.next() == Some('='),
        sign => sign.is_none_or(|sign| "),:/^|&~<>=".contains(sign)),
    }
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str) -> Self {
        Self {
            text,
            at: 0,
            depth: 0,
            in_targets: false,
            listing: None,
            parameters: None,
            coefficient: None,
            links: 0,
            has_random: false,
        }
    }

    /// Skips spaces, and returns what is left.
    pub fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_start();
        self.at = self.text.len() - rest.len();
        rest
    }

    /// Skips spaces, and returns the offset of the next token.
    pub fn start(&mut self) -> usize {
        self.rest();
        self.at
    }

    /// Peeks at the letters and digits that come next, without consuming them.
    pub fn word(&mut self) -> &'a str {
        leading(self.rest(), is_name_part)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.text[self.at..].trim_start().starts_with(token);
        if found {
            self.at = self.start() + token.len();
        }
        found
    }

    /// Takes a word and the sign after it, as in `log(` or `df =`, if both come next.
    pub fn eat_before(&mut self, word: &str, sign: &str) -> bool {
        let at = self.at;
        let found = self.word() == word && self.eat(word) && self.eat(sign);
        if !found {
            self.at = at;
        }
        found
    }

    pub fn error(&mut self, message: impl Spell) -> Error {
        let start = self.start();
        self.error_from(start, message)
    }

    /// An error about all that was taken since `start`.
    pub fn error_from(&self, start: usize, message: impl Spell) -> Error {
        error_at(self.text, start..self.at, message)
    }

    pub fn expect(&mut self, token: &str, message: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.error(message)) }
    }

    pub fn enter_nesting(&mut self) -> Result<()> {
        self.depth += 1;
        self.allow(self.depth)
    }

    /// Counts one more operator in a chain.
    pub fn enter_link(&mut self) -> Result<()> {
        self.links += 1;
        match self.coefficient {
            None => self.enter_nesting(),
            Some(_) if self.links > MAX_LINKS => Err(self.error(format!("it has more than {MAX_LINKS} operators"))),
            Some(_) => Ok(()),
        }
    }

    pub fn allow(&mut self, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(self.error(format!("the formula nests more than {MAX_DEPTH} operations deep")));
        }
        Ok(())
    }

    /// The text between two of one of these `quotes`, if it comes next.
    pub fn quoted(&mut self, quotes: &[char]) -> Result<Option<&'a str>> {
        let Some(&quote) = quotes.iter().find(|&&quote| self.rest().starts_with(quote)) else { return Ok(None) };
        let Some((inside, _)) = self.rest()[1..].split_once(quote) else {
            return Err(self.error("this quote is never closed"));
        };
        self.at += inside.len() + 2;
        Ok(Some(inside))
    }

    pub fn string(&mut self) -> Result<Option<&'a str>> {
        self.quoted(&['"', '\''])
    }

    pub fn truth(&mut self) -> Option<bool> {
        let word = self.word();
        (["TRUE", "True", "FALSE", "False"].contains(&word) && self.eat(word)).then(|| word.starts_with('T'))
    }

    /// A whole number from 1 to `most`.
    pub fn count(&mut self, most: usize, what: &str) -> Result<usize> {
        let word = self.word();
        match word.parse().ok().filter(|count| (1..=most).contains(count)) {
            Some(count) if self.eat(word) => Ok(count),
            _ => Err(self.error(format!("{what} must be a whole number from 1 to {most}"))),
        }
    }

    /// With `whole`, every `*` in the name is a wildcard. Otherwise one between two names multiplies or crosses them.
    pub fn name(&mut self, whole: bool) -> Result<Name> {
        let (rest, start) = (self.rest(), self.at);
        let exact = |text: &str, span| Name { text: text.to_owned(), span, pattern: false, constant: None };
        if let Some(text) = self.quoted(&['`'])? {
            return Ok(exact(text, start..self.at));
        }
        if self.eat_before("Q", "(") {
            let usage = r#"expected Q("name")"#;
            let (start, text) = (self.start(), self.string()?.ok_or_else(|| self.error(usage))?);
            let name = exact(text, start..self.at);
            return self.expect(")", usage).map(|()| name);
        }
        let wild = leading(rest, |c| is_name_part(c) || "*?".contains(c));
        let is_argument =
            (wild.ends_with('*') || wild.starts_with('*')) && rest[wild.len()..].trim_start().starts_with(')');
        let text = if whole || (self.in_targets && is_argument) {
            wild
        } else {
            let first = usize::from(rest.starts_with('*') && !rest.starts_with("**"));
            let end = first + leading(&rest[first..], |c| is_name_part(c) || c == '?').len();
            &rest[..end + usize::from(end > 0 && rest[end..].strip_prefix('*').is_some_and(ends_pattern))]
        };
        // A lone `*` on the right is more often a typing error than a pattern, since `.` already means all columns.
        if text.is_empty() || (text == "*" && !whole && !self.in_targets) {
            return Err(self.error("expected a column's name; one with spaces or signs goes in back quotes"));
        }
        self.at += text.len();
        if text.starts_with(|c: char| c.is_ascii_digit()) && text.parse::<f64>().is_ok() {
            let message = "a number is not a column; put arithmetic inside I(...), or such a name in back quotes";
            return Err(self.error_from(start, message));
        }
        Ok(Name { pattern: text.contains(['*', '?']), ..exact(text, start..self.at) })
    }
}
