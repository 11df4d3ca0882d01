//! Transactions. PostgreSQL runs them side by side. SQLite has one writer, which commits whatever
//! is queued as a group, so that many sessions share one sync to disk.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use sqlx::{AnyConnection, AnyPool, Connection, Executor};
use tokio::sync::{Mutex, mpsc, oneshot};

use super::database::in_time;
use super::{Error, Result};

const MAX_GROUP: usize = 256;
const MAX_QUEUED: usize = 4_096;
/// Row locks order the writes. A server whose default is stricter would refuse some instead.
const BEGIN_CONCURRENT: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";

/// Hands a job's value to its caller, once it is committed.
type Answer = Box<dyn FnOnce() + Send>;
type Job = Box<
    dyn for<'c> FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, std::result::Result<Answer, Undo>>
        + Send,
>;

/// A job failed, and has told its caller.
pub struct Undo;

#[derive(Clone)]
pub enum Writer {
    Concurrent(AnyPool),
    Grouped(mpsc::Sender<(Job, oneshot::Sender<Arc<sqlx::Error>>)>),
}

impl Writer {
    /// Whoever else holds `writing` holds the writer back.
    pub fn grouped(pool: AnyPool, writing: Arc<Mutex<()>>) -> Self {
        let (queue, mut queued) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(async move {
            let mut group = Vec::new();
            while queued.recv_many(&mut group, MAX_GROUP).await > 0 {
                let _writing = writing.lock().await;
                let (jobs, failures): (_, Vec<oneshot::Sender<_>>) = group.drain(..).unzip();
                if let Err(error) = commit(&pool, "BEGIN IMMEDIATE", jobs).await.map_err(Arc::new) {
                    failures.into_iter().for_each(|failure| drop(failure.send(error.clone())));
                }
            }
        });
        Self::Grouped(queue)
    }

    pub async fn write<T, F>(&self, job: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, Result<T>> + Send + 'static,
    {
        let (reply, replied) = oneshot::channel();
        let (failure, failed) = oneshot::channel();
        let job: Job = Box::new(|connection| {
            Box::pin(async move {
                // A panic must not take SQLite's only writer with it.
                let result = AssertUnwindSafe(async { job(connection).await }).catch_unwind().await;
                match result.unwrap_or_else(|_| Err(sqlx::Error::WorkerCrashed.into())) {
                    Ok(value) => Ok(Box::new(move || drop(reply.send(Ok(value)))) as Answer),
                    Err(error) => {
                        drop(reply.send(Err(error)));
                        Err(Undo)
                    }
                }
            })
        });
        match self.clone() {
            Self::Grouped(queue) => drop(queue.send((job, failure)).await),
            Self::Concurrent(pool) => drop(tokio::spawn(async move {
                if let Err(error) = in_time(commit(&pool, BEGIN_CONCURRENT, vec![job])).await {
                    drop(failure.send(Arc::new(error)));
                }
            })),
        }
        match replied.await {
            Ok(result) => result,
            Err(_) => Err(failed.await.map_or(sqlx::Error::WorkerCrashed.into(), Error::Database)),
        }
    }
}

/// Commits the jobs that succeed. One that fails is undone alone.
async fn commit(pool: &AnyPool, begin: &'static str, jobs: Vec<Job>) -> sqlx::Result<()> {
    let mut connection = pool.acquire().await?;
    let result = run(&mut connection, begin, jobs).await;
    if result.is_err() {
        // On a full disk SQLite ends the transaction behind the driver's back.
        connection.close_on_drop();
    }
    result
}

async fn run(
    connection: &mut AnyConnection,
    begin: &'static str,
    jobs: Vec<Job>,
) -> sqlx::Result<()> {
    let alone = jobs.len() == 1;
    let mut transaction = connection.begin_with(begin).await?;
    let mut answers = Vec::with_capacity(jobs.len());
    for job in jobs {
        if !alone {
            transaction.execute("SAVEPOINT job").await?;
        }
        match job(&mut transaction).await {
            Ok(answer) => answers.push(answer),
            Err(Undo) if alone => return transaction.rollback().await,
            Err(Undo) => _ = transaction.execute("ROLLBACK TO job").await?,
        }
    }
    transaction.commit().await?;
    answers.into_iter().for_each(|answer| answer());
    Ok(())
}
