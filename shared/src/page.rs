//! Pagination for list calls (AIP-158): bounds `page_size`, and encodes a cursor as an opaque
//! `page_token`.

use std::{fmt::Display, str::FromStr};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use crate::invalid::{Invalid, invalid};

pub const DEFAULT_SIZE: usize = 100;
pub const MAX_SIZE: usize = 1000;

/// How many items to return: the default for 0, and never more than the maximum.
pub fn size(page_size: i32) -> Result<usize, Invalid> {
    match usize::try_from(page_size) {
        Ok(0) => Ok(DEFAULT_SIZE),
        Ok(size) => Ok(size.min(MAX_SIZE)),
        Err(_) => Err(invalid(
            "page_size",
            format!("is {page_size}; use 1 to {MAX_SIZE}, or 0 for {DEFAULT_SIZE}"),
        )),
    }
}

/// The token that continues a listing from `cursor`.
pub fn token(cursor: impl Display) -> String {
    URL_SAFE_NO_PAD.encode(format!("after:{cursor}"))
}

/// The cursor inside a token, or `None` for the first page.
pub fn cursor<T: FromStr>(page_token: &str) -> Result<Option<T>, Invalid> {
    if page_token.is_empty() {
        return Ok(None);
    }
    let decode = || {
        let text = String::from_utf8(URL_SAFE_NO_PAD.decode(page_token).ok()?).ok()?;
        text.strip_prefix("after:").filter(|cursor| !cursor.contains('\0'))?.parse().ok()
    };
    decode().map(Some).ok_or_else(|| {
        invalid(
            "page_token",
            "is not one that this call gave; pass the last next_page_token, or none to start over",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_defaulted_clamped_or_refused() {
        assert_eq!([0, 7, i32::MAX].map(|n| size(n).unwrap()), [100, 7, 1000]);
        assert_eq!(size(-1).unwrap_err().field, "page_size");
    }

    #[test]
    fn only_our_own_tokens_give_a_cursor() {
        assert_eq!(cursor::<u64>(&token(42)).unwrap(), Some(42));
        assert_eq!(cursor::<u64>("").unwrap(), None);
        for foreign in ["42", "not a token", &token("name")] {
            assert!(cursor::<u64>(foreign).is_err(), "{foreign}");
        }
    }
}
