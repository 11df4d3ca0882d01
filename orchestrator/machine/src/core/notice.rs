//! Notices: text for the model from Berth itself. Brackets set it apart from a user's text.

use berth_api::v1::NoticeAdded;
use berth_api::v1::event::Kind;

/// A notice at the end of the conversation. After an answer, it sends the model back to work.
pub fn notice(topic: &str, text: impl AsRef<str>) -> Kind {
    Kind::NoticeAdded(bracketed(topic, text.as_ref()))
}

/// A notice that goes before a user's message that the model has not seen yet, so that the user has
/// the last word.
pub fn notice_ahead(topic: &str, text: impl AsRef<str>) -> Kind {
    Kind::NoticeAdded(NoticeAdded { ahead: true, ..bracketed(topic, text.as_ref()) })
}

fn bracketed(topic: &str, text: &str) -> NoticeAdded {
    NoticeAdded { text: format!("[{text}]"), topic: topic.into(), ahead: false }
}
