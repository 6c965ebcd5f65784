//! The one error type. A bad call is an [`Error`]; a bad group is a [`Status`](crate::Status).

use super::message::{Interface, Message, Spell, message};

/// Why a call gave no result. The message names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The data, the formula or the options are at fault.
    #[error("{0}")]
    Input(String),
    /// A GPU was asked for, and there is none or it failed.
    #[error("{0}")]
    Gpu(String),
    /// The results, or temporary files, could not be written.
    #[error("cannot write: {0}")]
    Output(#[from] std::io::Error),
    /// [`Progress::cancel`](crate::Progress::cancel) stopped the work.
    #[error("cancelled")]
    Cancelled,
    /// An [`Error::Input`] that names options, before it is spelled for the caller. No public function returns it.
    #[doc(hidden)]
    #[error("{}", .0.text(Interface::Library))]
    Unspelled(Message),
}

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Says what a refusal is about. Any other error is no fault of that, and stays as it is.
    pub(crate) fn about(self, subject: impl Spell) -> Self {
        match self {
            Self::Input(why) => message!("{}: {why}", subject).into(),
            Self::Unspelled(why) => message!("{}: {}", subject, why).into(),
            other => other,
        }
    }

    /// Adds a line of advice to a refusal.
    pub(crate) fn and(self, advice: impl Spell) -> Self {
        match self {
            Self::Input(why) => message!("{why}\n{}", advice).into(),
            Self::Unspelled(why) => message!("{}\n{}", why, advice).into(),
            other => other,
        }
    }

    /// Turns a refusal that names options into an [`Error::Input`] in the spelling of `interface`.
    pub(crate) fn spelled(self, interface: Interface) -> Self {
        match self {
            Self::Unspelled(message) => Self::Input(message.text(interface).to_owned()),
            other => other,
        }
    }
}

impl From<Message> for Error {
    fn from(message: Message) -> Self {
        let has_two_spellings = message.names_an_option();
        let error = Self::Unspelled(message);
        if has_two_spellings { error } else { error.spelled(Interface::Library) }
    }
}

impl From<arrow_schema::ArrowError> for Error {
    fn from(error: arrow_schema::ArrowError) -> Self {
        match error {
            arrow_schema::ArrowError::IoError(_, error) => Self::Output(error),
            other => Self::Input(other.to_string()),
        }
    }
}

/// Returns an [`Error::Input`]. The arguments are those of [`message!`].
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::base::error::Error::from($crate::base::message::message!($($message)*)))
    };
}
pub(crate) use refuse;
