//! The session that a question is about. What is kept of it here never changes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use berth_api::v1::Repository;
use berth_shared::repository;
use hashlink::LruCache;
use parking_lot::Mutex;
use url::Url;

use super::endpoint::{owner, repository_id};
use crate::ids::{SessionKey, SubjectId};
use crate::secrets::{self, Origin};
use crate::store::{self, Log, Sessions, Store};

const MAX_CACHED: usize = 4_096;
/// The user name that GitHub expects with a token. GitLab and Gitea accept any.
const DEFAULT_USER: &str = "x-access-token";

pub struct Subject {
    pub session: SessionKey,
    /// Where its secrets come from.
    pub sources: Vec<String>,
    pub token_names: BTreeSet<String>,
    /// Whether the sandbox is a temporary one that clones a repository.
    pub is_cloning: bool,
    /// The repositories whose tokens the sandbox may use.
    pub remotes: Vec<Remote>,
    /// Whether the session's record of requests is at its limit.
    pub is_full: AtomicBool,
}

pub struct Remote {
    /// Among the session's repositories.
    pub index: usize,
    pub id: String,
    pub owner: String,
    pub origin: Origin,
    pub user: String,
    pub repository: Repository,
}

pub struct Subjects {
    sessions: Sessions,
    log: Log,
    cache: Mutex<LruCache<String, Arc<Subject>>>,
}

impl Subjects {
    pub fn new(store: &Store) -> Self {
        let cache = Mutex::new(LruCache::new(MAX_CACHED));
        Self { sessions: store.sessions().clone(), log: store.log().clone(), cache }
    }

    pub async fn find(&self, tenant: &str, id: &str) -> store::Result<Arc<Subject>> {
        let cached = self.cache.lock().get(id).cloned();
        let subject = match cached {
            Some(subject) => subject,
            None => {
                let subject = Arc::new(self.load(id).await?);
                self.cache.lock().insert(id.into(), subject.clone());
                subject
            }
        };
        if *subject.session.tenant == *tenant { Ok(subject) } else { Err(store::Error::NoSession) }
    }

    async fn load(&self, id: &str) -> store::Result<Subject> {
        let SubjectId { session, cloning } = id.parse().map_err(|_| store::Error::NoSession)?;
        let session = self.sessions.root(&session).await?;
        let created = self.log.created(&session.id).await?;
        let repositories = match cloning {
            Some(_) => repository::cloned(&created),
            None => repository::reachable(&created),
        };
        let usable = repositories.iter().enumerate().filter(|(index, repository)| {
            !repository.token_secret.is_empty() && cloning.is_none_or(|cloned| cloned == *index)
        });
        Ok(Subject {
            remotes: usable.filter_map(Remote::new).collect(),
            token_names: secrets::token_names(&created),
            sources: secrets::own_tokens::sources(&created),
            is_cloning: cloning.is_some(),
            is_full: false.into(),
            session,
        })
    }
}

impl Remote {
    fn new((index, repository): (usize, &Repository)) -> Option<Self> {
        let (url, origin) = (Url::parse(&repository.url).ok()?, Origin::of(&repository.url)?);
        let user = percent_encoding::percent_decode_str(url.username()).decode_utf8_lossy();
        Some(Self {
            index,
            id: repository_id(&origin, url.path()),
            owner: owner(url.path()).into(),
            origin,
            user: if user.is_empty() { DEFAULT_USER.into() } else { user.into() },
            repository: repository.clone(),
        })
    }
}
