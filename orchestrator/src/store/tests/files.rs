//! Tests of when a stored file's content is erased.

use futures::TryStreamExt;

use super::*;
use crate::clock;

async fn put(store: &Store, tenant: &Tenant, file: File, data: &[u8]) -> File {
    let mut upload = store.files().begin(tenant).await.unwrap();
    upload.append(data).await.unwrap();
    upload.finish(File { size_bytes: data.len() as i64, ..file }).await.unwrap()
}

pub async fn content_lasts_while_it_has_a_name_or_a_session(store: Store) {
    let (session, files) = (create(&store, "a").await, store.files());
    let tenant = &session.tenant;
    let data = Vec::from_iter((0..(5 << 20) + 1).map(|index| (index % 251) as u8));
    let named = |id: &str| File { file_id: id.into(), ..Default::default() };
    let first = put(&store, tenant, named("kept"), &data).await;
    assert_eq!(put(&store, tenant, named("kept"), b"a repeat").await, first);
    let expired = File { expire_time: Some(clock::now().into()), ..named("expired") };
    put(&store, tenant, expired, b"old").await;
    let mut broken_off = files.begin(tenant).await.unwrap();
    broken_off.append(&data).await.unwrap();
    assert_eq!(files.list(tenant, None, 10).await.unwrap().len(), 1);
    assert!(files.find(tenant, "expired").await.unwrap().is_none());
    drop(broken_off);

    let content_id = files.find(tenant, "kept").await.unwrap().unwrap().content_id;
    files.keep_for(&session.id, &content_id).await.unwrap();
    assert!(files.delete(tenant, "kept").await.unwrap());
    files.erase_expired().await.unwrap();
    eventually("one file", async || (count(&store, "files").await == 1).then_some(())).await;
    let read = || files.read(&content_id, first.size_bytes).try_collect::<Vec<_>>();
    assert!(read().await.unwrap().concat() == data);

    store.sessions().delete(&session).await.unwrap();
    files.erase_expired().await.unwrap();
    assert_eq!((count(&store, "files").await, count(&store, "file_chunks").await), (0, 0));
    assert!(matches!(read().await, Err(Error::FileGone)));
    let late = create(&store, "b").await;
    assert!(matches!(files.keep_for(&late.id, &content_id).await, Err(Error::FileGone)));
}
