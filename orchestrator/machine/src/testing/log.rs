//! What a test can read in the session's log.

use std::mem::discriminant;

use super::*;
use crate::projection::for_clients;

impl Scenario {
    /// Every event of this kind, oldest first.
    pub fn events<T: prost::Message + Default>(&self, kind: EventKind<T>) -> Vec<T> {
        self.log.iter().filter_map(|event| payload(event, kind)).collect()
    }

    /// Whether any event shows `text` to clients.
    pub fn can_clients_read(&self, text: &str) -> bool {
        self.log.iter().any(|event| format!("{:?}", for_clients(event.clone())).contains(text))
    }

    pub fn is_logged(&self, text: &str) -> bool {
        format!("{:?}", self.log).contains(text)
    }

    pub fn count<T: prost::Message + Default>(&self, kind: EventKind<T>) -> usize {
        self.events(kind).len()
    }

    #[track_caller]
    pub fn last<T: prost::Message + Default>(&self, kind: EventKind<T>) -> T {
        let Some(last) = self.events(kind).pop() else {
            panic!("there is no {} in {:?}", name_of(kind), self.event_names());
        };
        last
    }

    pub fn event_names(&self) -> Vec<String> {
        self.log.iter().filter_map(|event| event.kind.as_ref()).map(name).collect()
    }

    /// The texts of the notices whose topic starts with `topic`.
    pub fn notices(&self, topic: &str) -> Vec<String> {
        let notices = self.events(Kind::NoticeAdded).into_iter();
        notices.filter(|notice| notice.topic.starts_with(topic)).map(|notice| notice.text).collect()
    }

    /// How the latest turn ended.
    #[track_caller]
    pub fn turn_result(&self) -> TurnResult {
        assert!(!self.is_turn_running(), "the turn has not ended: {:?}", self.event_names());
        self.last(Kind::TurnEnded)
    }

    pub fn is_turn_running(&self) -> bool {
        self.state.running_turn().is_some()
    }

    #[track_caller]
    pub fn assert_completed(&self, output: &str) {
        self.assert_stopped(StopReason::Completed, "");
        assert_eq!(self.turn_result().output, output);
    }

    #[track_caller]
    pub fn assert_stopped(&self, reason: StopReason, error: &str) {
        let result = self.turn_result();
        assert_eq!((result.stop_reason(), result.error.as_str()), (reason, error));
        assert_eq!(result.success, reason == StopReason::Completed);
    }
}

pub(super) fn is_kind<T: Default>(event: &Kind, kind: EventKind<T>) -> bool {
    discriminant(event) == discriminant(&kind(T::default()))
}

pub(super) fn name_of<T: Default>(kind: EventKind<T>) -> String {
    name(&kind(T::default()))
}

fn name(event: &Kind) -> String {
    format!("{event:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}

/// A constructor cannot be used as a pattern, so this reads the payload from the event's encoding:
/// a varint key, and then the length-delimited message.
fn payload<T: prost::Message + Default>(event: &Event, kind: EventKind<T>) -> Option<T> {
    let event = event.kind.as_ref().filter(|event| is_kind(event, kind))?;
    let mut bytes = Vec::new();
    event.encode(&mut bytes);
    let mut rest = bytes.as_slice();
    let _key = prost::decode_length_delimiter(&mut rest).unwrap();
    Some(T::decode_length_delimited(rest).unwrap())
}
