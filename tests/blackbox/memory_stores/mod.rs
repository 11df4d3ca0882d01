//! Memory stores as sessions see them: folders under `/mnt/memory`. `managed::memory_stores` covers
//! the calls that manage them.

mod recovery;
mod writing;

use berth_api::v1::event::Kind;
use berth_api::v1::memory_entry::Entry;
use berth_api::v1::memory_store_service_client::MemoryStoreServiceClient;
use berth_api::v1::*;
use berth_shared::client::Channel;

use crate::sessions::{Chat, Stack};

/// A store, and a client that survives its server's restarts.
struct Store {
    chat: Chat,
    id: String,
}

impl Store {
    async fn create(stack: &Stack, id: &str, files: &[(&str, &str)]) -> Self {
        let store = Self { chat: stack.chat(id), id: id.into() };
        let request = CreateMemoryStoreRequest { memory_store_id: id.into(), ..Default::default() };
        store.client().create_memory_store(request).await.unwrap();
        for (path, content) in files {
            store.put(path, content).await;
        }
        store
    }

    fn client(&self) -> MemoryStoreServiceClient<Channel> {
        MemoryStoreServiceClient::new(self.chat.channel())
    }

    /// A new session that mounts the store.
    async fn session(&self, name: &str, read_only: bool) -> Chat {
        let mount =
            MemoryStoreMount { memory_store_id: self.id.clone(), read_only, ..Default::default() };
        let mut chat = self.chat.clone();
        chat.id = name.into();
        let request = CreateSessionRequest {
            session_id: name.into(),
            memory_stores: vec![mount],
            ..Default::default()
        };
        chat.client().create_session(request).await.unwrap();
        chat
    }

    /// Runs a turn with one command in the store's folder. If the model is told of a problem, the
    /// answer is that notice.
    async fn run(&self, chat: &Chat, command: &str) -> String {
        chat.ask(&format!("$ cd /mnt/memory/{}; {command}", self.id)).await
    }

    async fn files(&self) -> Vec<MemoryFile> {
        let request = ListMemoryFilesRequest {
            memory_store_id: self.id.clone(),
            include_content: true,
            ..Default::default()
        };
        let entries = self.client().list_memory_files(request).await.unwrap().into_inner().entries;
        let file = |it: MemoryEntry| match it.entry {
            Some(Entry::File(file)) => file,
            other => panic!("{other:?}"),
        };
        entries.into_iter().map(file).collect()
    }

    /// Every file, as `PATH=CONTENT`.
    async fn contents(&self) -> Vec<String> {
        self.files().await.iter().map(|it| format!("{}={}", it.path, it.content().trim())).collect()
    }

    async fn file_id(&self, path: &str) -> Option<String> {
        self.files().await.into_iter().find(|file| file.path == path).map(|it| it.memory_file_id)
    }

    async fn put(&self, path: &str, content: &str) {
        let (memory_store_id, content) = (self.id.clone(), content.to_owned());
        if let Some(memory_file_id) = self.file_id(path).await {
            let request = UpdateMemoryFileRequest {
                memory_store_id,
                memory_file_id,
                content: Some(content),
                ..Default::default()
            };
            self.client().update_memory_file(request).await.unwrap();
        } else {
            let path = path.into();
            let request =
                CreateMemoryFileRequest { memory_store_id, path, content, ..Default::default() };
            self.client().create_memory_file(request).await.unwrap();
        }
    }

    async fn remove(&self, path: &str) {
        let request = DeleteMemoryFileRequest {
            memory_store_id: self.id.clone(),
            memory_file_id: self.file_id(path).await.unwrap(),
            ..Default::default()
        };
        self.client().delete_memory_file(request).await.unwrap();
    }

    /// The versions that a session wrote, oldest first, as `OPERATION PATH`.
    async fn written_by(&self, chat: &Chat) -> Vec<String> {
        let request = ListMemoryVersionsRequest {
            memory_store_id: self.id.clone(),
            page_size: 1_000,
            author: Some(MemoryActor { session_id: chat.id.clone(), ..Default::default() }),
            ..Default::default()
        };
        let listed = self.client().list_memory_versions(request).await.unwrap().into_inner();
        let describe = |it: &MemoryVersion| match it.conflicted {
            true => format!("Conflicted {}", it.path),
            false => format!("{:?} {}", it.operation(), it.path),
        };
        listed.memory_versions.iter().rev().map(describe).collect()
    }
}

/// Everything that the model has been told about its stores.
async fn notices(chat: &Chat) -> String {
    let pick = |kind| match kind {
        Kind::NoticeAdded(notice) if notice.topic == "memory_stores" => Some(notice.text),
        _ => None,
    };
    chat.logged(pick).await.join("\n")
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}
