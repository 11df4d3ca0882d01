//! Lets a script reject a history as providers do, by the path of what it objects to.

use serde_json::Value;

use super::{Protocol, Reply, Request};

impl Request {
    /// A 400 that names the first message, block or tool with `text` in it, if there is one.
    pub fn rejection_of(&self, text: &str) -> Option<Reply> {
        let lists = ["tools", "messages", "input"].into_iter();
        let path = lists
            .filter_map(|list| Some(list.to_owned() + &self.path(&self.json[list], text)?))
            .next()?;
        Some(Reply::error(400, format!("{path}: this cannot be used")))
    }

    /// The path from `node` to the innermost item of a list that has `text`.
    fn path(&self, node: &Value, text: &str) -> Option<String> {
        let (index, item) = node
            .as_array()?
            .iter()
            .enumerate()
            .find(|(_, item)| item.to_string().contains(text))?;
        let inner = ["content", "output"]
            .into_iter()
            .find_map(|field| Some(format!(".{field}{}", self.path(&item[field], text)?)));
        let inner = inner.unwrap_or_default();
        Some(match self.protocol {
            Protocol::Anthropic => format!(".{index}{inner}"),
            Protocol::Responses | Protocol::Chat => format!("[{index}]{inner}"),
        })
    }
}
