//! Pagination of list operations.

use std::fmt::Display;
use std::str::FromStr;

use berth_shared::page;
use prost::Message;

use super::checks::Checked;

/// A page ends early at this size, to stay under the 4 MiB that gRPC clients accept by default.
pub const MAX_BYTES: usize = 3 << 20;

/// A request's `page_size` and `page_token`.
pub struct Page<Cursor> {
    pub size: usize,
    /// The cursor of the previous page's last item. `None` for the first page.
    pub after: Option<Cursor>,
}

impl<Cursor: FromStr> Page<Cursor> {
    pub fn parse(page_size: i32, page_token: &str) -> Checked<Self> {
        let size = page::size(page_size)?;
        Ok(Self { size, after: page::cursor(page_token)? })
    }

    /// How many items to fetch. The extra one shows whether there is a next page.
    pub fn fetch_count(&self) -> usize {
        self.size + 1
    }

    /// Takes a page from items with their cursors, and returns it with its `next_page_token`.
    pub fn fill<T: Message>(
        &self,
        items: impl IntoIterator<Item = (impl Display, T)>,
    ) -> (Vec<T>, String) {
        let mut taken = Vec::new();
        let mut bytes = 0;
        let mut last_cursor = None;
        for (cursor, item) in items {
            bytes += item.encoded_len();
            let is_full = taken.len() == self.size || bytes > MAX_BYTES;
            if is_full && let Some(last) = last_cursor {
                return (taken, page::token(last));
            }
            taken.push(item);
            last_cursor = Some(cursor);
        }
        (taken, String::new())
    }
}

impl Page<String> {
    /// For lists in order of name: the name to start after, which is empty for the first page.
    pub fn after_name(&self) -> &str {
        self.after.as_deref().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the page's length, and the cursor in its token.
    fn fill(page_size: i32, item_bytes: &[usize]) -> (usize, Option<usize>) {
        let items = item_bytes.iter().map(|bytes| "x".repeat(*bytes)).enumerate();
        let (items, token) = Page::<usize>::parse(page_size, "").unwrap().fill(items);
        (items.len(), Page::parse(page_size, &token).unwrap().after)
    }

    #[test]
    fn only_a_page_with_more_after_it_has_a_token() {
        assert_eq!(fill(2, &[1, 1]), (2, None));
        assert_eq!(fill(2, &[1, 1, 1]), (2, Some(1)));
    }

    #[test]
    fn a_page_ends_at_the_size_limit_but_is_never_empty() {
        assert_eq!(fill(10, &[MAX_BYTES / 2, MAX_BYTES / 2]), (1, Some(0)));
        assert_eq!(fill(10, &[MAX_BYTES * 2, 1]), (1, Some(0)));
    }
}
