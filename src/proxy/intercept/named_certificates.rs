//! Learns the names for which the apiservers have a certificate of their own, from
//! `--tls-sni-cert-key`. We lack those keys, so such connections cannot be terminated here.
//!
//! It asks an apiserver, because the flag names files, and the names in those can change at any time.

mod question;

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use rustls::pki_types::{CertificateDer, ServerName};
use tokio::time::{Instant, timeout};

use self::question::{Answer, ask_any};
use crate::config::Mode;
use crate::config::keys::ListenerIdentity;
use crate::lock::lock;
use crate::policy::ids::BackendSet;
use crate::upstream::cluster::Cluster;

/// One thread's way to find out whether a name has a certificate of its own.
pub struct NamedCertificates<'a> {
    known: &'a Mutex<KnownNames>,
    /// One question at a time, since each costs an apiserver a handshake. Each thread has its own
    /// queue, or a source would have as many places in it as there are threads.
    asking: tokio::sync::Mutex<()>,
}

impl<'a> NamedCertificates<'a> {
    pub fn new(known: &'a Mutex<KnownNames>) -> Self {
        Self { known, asking: tokio::sync::Mutex::default() }
    }

    pub async fn has(&self, cluster: &Cluster, name: &str) -> bool {
        let config = cluster.config();
        let (ListenerIdentity::FrontProxy(keys), Ok(server_name)) =
            (config.keys.listener_identity(Mode::Http), ServerName::try_from(name.to_owned()))
        else {
            return false;
        };
        let ours = &keys.serving.cert[0];
        let question = ask_any(cluster, BackendSet::default(), &server_name, ours);
        self.look_up(name, question, || is_valid_for(ours, &server_name)).await
    }

    async fn look_up(
        &self,
        name: &str,
        question: impl Future<Output = Option<Answer>>,
        is_ours_valid: impl FnOnce() -> bool,
    ) -> bool {
        let current = || lock(self.known).current(name, Instant::now());
        if let Some(has) = current() {
            return has;
        }
        let asked = async {
            let _turn = self.asking.lock().await;
            // A crowd that arrives together needs only its first one's answer.
            if let Some(has) = current() {
                return Some(has);
            }
            let Answer { has, holds } = question.await?;
            lock(self.known).insert(name, has, Instant::now() + holds);
            Some(has)
        };
        let began = Instant::now();
        timeout(TIME_LIMIT, asked).await.ok().flatten().unwrap_or_else(|| {
            let mut known = lock(self.known);
            let has = known.guess(name, is_ours_valid);
            let holds = began.elapsed().min(TIME_LIMIT) * GUESS_HOLDS_PER_WAIT;
            known.insert(name, has, Instant::now() + holds);
            has
        })
    }
}

/// What all threads know of the names that clients have lately used.
#[derive(Default)]
pub struct KnownNames {
    /// Each answer, and until when it holds.
    names: HashMap<String, (bool, Instant)>,
    /// Until then, no guess may let a client hide its address behind a name that it has made up.
    has_found_any: bool,
}

impl KnownNames {
    fn current(&self, name: &str, now: Instant) -> Option<bool> {
        self.names.get(name).filter(|&&(_, until)| now < until).map(|&(has, _)| has)
    }

    /// With no earlier answer, a client that we would fail may as well try the apiserver.
    fn guess(&self, name: &str, is_ours_valid: impl FnOnce() -> bool) -> bool {
        self.names.get(name).map_or_else(|| self.has_found_any && !is_ours_valid(), |it| it.0)
    }

    fn insert(&mut self, name: &str, has: bool, until: Instant) {
        self.has_found_any |= has;
        if self.names.len() >= MAX_NAMES {
            // Any client can bring names that have no certificate, and a wildcard matches any number.
            let mut room = 0..MAX_NAMES / 2;
            self.names.retain(|_, &mut (has, _)| has && room.next().is_some());
        }
        self.names.insert(name.to_owned(), (has, until));
    }
}

fn is_valid_for(leaf: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    webpki::EndEntityCert::try_from(leaf)
        .is_ok_and(|it| it.verify_is_valid_for_subject_name(name).is_ok())
}

const TIME_LIMIT: Duration = Duration::from_secs(1);
/// All of a source's handshakes wait behind each question, so a slow failure is not repeated at once.
/// After a quick one, the next client may as well look for an apiserver.
const GUESS_HOLDS_PER_WAIT: u32 = 5;
const MAX_NAMES: usize = 1024;

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::pending;

    use tokio::time::sleep;

    use super::*;

    const NAME: &str = "api.example.com";
    const ANSWER_HOLDS: Duration = Duration::from_secs(60);

    fn answer(has: bool) -> Option<Answer> {
        Some(Answer { has, holds: ANSWER_HOLDS })
    }

    #[tokio::test(start_paused = true)]
    async fn clients_that_arrive_together_share_one_answer() {
        let (known, questions) = (Mutex::default(), Cell::new(0));
        let names = NamedCertificates::new(&known);
        let question = async || {
            questions.update(|count| count + 1);
            sleep(TIME_LIMIT * 2 / 3).await;
            answer(true)
        };
        let has = || names.look_up(NAME, question(), || true);
        assert_eq!(tokio::join!(has(), has(), has()), (true, true, true));
        assert_eq!(questions.get(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn silence_holds_up_one_client_and_leaves_the_last_answer() {
        let known = Mutex::default();
        let names = NamedCertificates::new(&known);
        names.look_up(NAME, async { answer(true) }, || true).await;
        sleep(ANSWER_HOLDS).await;
        let began = Instant::now();
        for _ in 0..3 {
            assert!(names.look_up(NAME, pending(), || true).await);
        }
        assert_eq!(began.elapsed(), TIME_LIMIT);
        sleep(TIME_LIMIT * GUESS_HOLDS_PER_WAIT).await;
        assert!(!names.look_up(NAME, async { answer(false) }, || true).await);
    }

    #[tokio::test(start_paused = true)]
    async fn a_question_on_one_thread_does_not_hold_up_another() {
        let known = Mutex::default();
        let [busy, free] = [(); 2].map(|()| NamedCertificates::new(&known));
        let slow = async {
            sleep(TIME_LIMIT / 2).await;
            answer(true)
        };
        let both = tokio::join!(
            busy.look_up("made.up", pending(), || false),
            free.look_up(NAME, slow, || true)
        );
        assert!(both.1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_just_within_the_limit_is_not_repeated_at_once_either() {
        let (known, began, wait) = (Mutex::default(), Instant::now(), TIME_LIMIT * 9 / 10);
        let names = NamedCertificates::new(&known);
        for _ in 0..3 {
            let failure = async {
                sleep(wait).await;
                None
            };
            names.look_up(NAME, failure, || true).await;
        }
        assert_eq!(began.elapsed(), wait);
    }

    #[test]
    fn made_up_names_neither_fill_the_table_nor_push_out_a_real_one() {
        for has in [false, true] {
            let (mut known, until) = (KnownNames::default(), Instant::now() + ANSWER_HOLDS);
            known.insert(NAME, true, until);
            for number in 0..3 * MAX_NAMES {
                known.insert(&format!("{number}.example.com"), has, until);
                assert!(known.names.len() <= MAX_NAMES);
            }
            assert!(has || known.current(NAME, Instant::now()) == Some(true));
        }
    }
}
