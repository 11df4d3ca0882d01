//! The model's provider, and the ways in which it can be in trouble.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use berth_tests::model::{Model, Reply, Request};
use parking_lot::Mutex;

use crate::load;

/// To add a kind, add it to [`Trouble::ALL`] and give it a name and a reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    Overload,
    RateLimit,
    DroppedStreams,
    RejectedHistory,
}

impl Trouble {
    pub const ALL: &[Self] =
        &[Self::Overload, Self::RateLimit, Self::DroppedStreams, Self::RejectedHistory];

    pub fn name(self) -> &'static str {
        match self {
            Self::Overload => "outages of the model",
            Self::RateLimit => "rate limits of the model",
            Self::DroppedStreams => "spells of dropped model streams",
            Self::RejectedHistory => "spells of rejected histories",
        }
    }

    /// What the request gets in place of its usual reply, if this trouble affects it.
    fn reply(self, request: &Request) -> Option<Reply> {
        let is_first = request.attempt == 1;
        Some(match self {
            Self::Overload if is_first => Reply::text("Half").and_overload(),
            Self::Overload => Reply::error(529, "Overloaded"),
            Self::RateLimit if is_first => Reply::error(429, "Please try again in 300ms."),
            Self::RateLimit if request.attempt > 4 => return None,
            Self::RateLimit => Reply::error(429, "Slow down").header("retry-after", "1"),
            Self::DroppedStreams => Reply::text("Half").and_disconnect(),
            Self::RejectedHistory => {
                let named = request.rejection_of(load::REASONING)?;
                let is_named = fastrand::bool();
                if is_named { named } else { Reply::error(400, "The request is not valid") }
            }
        })
    }
}

pub struct Provider {
    pub model: Model,
    trouble: Arc<Mutex<Option<Trouble>>>,
    failed_calls: Arc<AtomicUsize>,
}

impl Provider {
    pub async fn start() -> Self {
        let trouble = Arc::new(Mutex::new(None::<Trouble>));
        let failed_calls = Arc::new(AtomicUsize::new(0));
        let (current, count) = (trouble.clone(), failed_calls.clone());
        let model = Model::start(move |request| {
            let failure = current.lock().and_then(|trouble| trouble.reply(request));
            count.fetch_add(usize::from(failure.is_some()), Ordering::Relaxed);
            failure.unwrap_or_else(|| load::script(request))
        })
        .await;
        model.stop_recording();
        Self { model, trouble, failed_calls }
    }

    pub fn set_trouble(&self, trouble: Option<Trouble>) {
        *self.trouble.lock() = trouble;
    }

    pub fn failed_calls(&self) -> usize {
        self.failed_calls.load(Ordering::Relaxed)
    }
}
