//! The one error type. A bad call is an [`Error`]; a bad group is a [`Status`](crate::Status).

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
}

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Says what a refusal is about. Any other error is no fault of that, and stays as it is.
    pub(crate) fn about(self, subject: impl std::fmt::Display) -> Self {
        match self {
            Self::Input(why) => Self::Input(format!("{subject}: {why}")),
            other => other,
        }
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

/// Returns an [`Error::Input`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::base::error::Error::Input(format!($($message)*)))
    };
}
pub(crate) use refuse;
