"""Who may use each route. A new route needs a line here.

A line has who may read (GET), who may write (every other method), and paths; `{a,b}` stands for both.
A page that only shows takes a POST as it takes a GET. `-` means that nobody may.

    anyone    no sign-in
    user      anyone who is signed in; they see only what is their teams', or as a viewer everyone's
    member    the same without viewers; they change only what is theirs
    leads     any team's lead, and planners and admins
    team      the members and leads of the team that the record belongs to, and viewers, planners and admins
    inside    the same without viewers, because it shows what a job runs
    owner     the member whose job it is, their leads, and planners and admins
    owner+    the same; another team's lead is not refused, but told that there is no such record
    lead      a lead of the team that the record belongs to, and planners and admins
    limited   the member whose limits they are, their leads, and viewers, planners and admins
    uploads   the user who uploaded the file, and planners and admins
    self      only the user whom it belongs to; `self+`: admins too
    planner   planners and admins
    admin     admins
    key       no user, whatever their role: only the secret that is made for this route
"""

import re

PAGES = """
anyone  anyone  /{healthz,readyz} /sign-in/ /sign-in/reset/ /sign-in/reset/UIDB64/TOKEN/
anyone  -       /sign-in/oidc/{,callback/}
-       anyone  /sign-in/demo/USERNAME/
key     key     /metrics /do-next/feed/SECRET.ics
-       user    /sign-out/ /notifications/read/
-       member  /do-next/feed/ /jobs/preview/
-       owner+  /runs/review/ /do-next/KEY/
member  member  /jobs/add/ /do-next/ /launches/ /files/{,KIND/WHAT.EXTENSION}
user    user    /{start,search,upcoming,account,account/password,notifications}/
user    user    / /plan.csv /fleet/ /jobs/ /jobs.csv /runs/ /launches/{example.py,runner.py}
user    user    /plans/{,ID/,status/,reality/} /advice/ /teams/ /efficiency/
user    user    /reports/{month,spend,chargeback,deferral,forecast}/ /reports/NAME/TABLE.EXTENSION
user    -       /api/
-       self    /account/tokens/ID/revoke/
team    team    /jobs/ID/ /runs/ID/bill/
team    lead    /teams/ID/
inside  inside  /jobs/ID/{autoscaling/,launch/,launch/KIND/,log/,log.txt} /launches/ID/
owner   owner   /jobs/ID/edit/
uploads uploads /files/ID/
-       uploads /files/ID/{apply,discard}/
-       owner   /jobs/ID/{preview,cancel,report,undo-declines,lift-hold}/
-       owner   /launches/ID/{discard,keep}-disks/
lead    lead    /teams/ID/members/MEMBER/
-       lead    /teams/ID/job-defaults/
-       planner /jobs/ID/{pin,approve,proposal}/ /plans/{replan,stop,ID/publish,ID/discard}/
planner planner /check-up/ /{what-if,replays}/{,ID/} /settings/{rules,rules/waiting,fleet-defaults,teams}/
-       planner /settings/rules/waiting/replay/ /capacity/ID/delete/
planner planner /capacity/{,add/,compare/,ID/,ID/export/}
planner planner /fleet/{gpu-types,sites,pools,racks,outages,reservations}/{,add/,ID/}
-       planner /fleet/{gpu-types,sites,pools,racks,outages,reservations}/ID/delete/
-       planner /{what-if,replays}/ID/delete/ /fleet/racks/ID/{fail,repair}/ /fleet/clusters/ID/sync/
planner planner /fleet/pools/repairs/
-       planner /fleet/pools/ID/repair/
planner planner /fleet/clusters/ /fleet/clusters/set-up/KIND/
planner admin   /fleet/clusters/ID/state/ /launches/back-ends/ID/state/ /bills/ID/lines/KEY/
planner admin   /bills/disputes/ID/
planner planner /bills/{disputes/,disputes.EXTENSION}
admin   admin   /fleet/clusters/{add,ID,ID/test}/ /launches/back-ends/ID/{,test/}
-       admin   /fleet/clusters/ID/delete/
planner planner /launches/{alarms,storage-roots,team-mappings}/ /launches/back-ends/ID/account.yaml
-       planner /launches/{switch,alarms/ID/seen,pools/ID/resume}/
admin   admin   /launches/{storage-roots,team-mappings}/{add,ID}/ /launches/rules/
-       admin   /launches/{back-ends,storage-roots,team-mappings}/ID/delete/ /launches/back-ends/ID/prices/
planner planner /efficiency/{sharing,costs}/{,add/,ID/} /efficiency/sharing/ID/set-up/{,NAME}
planner planner /efficiency/sources/
-       planner /efficiency/{sharing,costs}/ID/delete/ /efficiency/speeds/ID/apply/
admin   admin   /efficiency/sources/{add,ID}/
-       admin   /efficiency/sources/ID/delete/ /teams/top-ups/ID/decide/
planner planner /prices/{,regions/,rates/,commitments/,aliases/,windows/,providers/,quotes/}
admin   admin   /prices/{commitments,aliases,windows,providers,quotes,rates}/{add,ID}/
-       admin   /prices/{commitments,aliases,windows,providers,quotes,rates}/ID/delete/
-       admin   /prices/regions/ID/allow/
planner planner /bills/{,demo/,rentals/,rules/,internal-rates/}
planner planner /bills/ID/{,pdf/,files/SOURCE/,disputes.EXTENSION,parts/PART/,machines/}
admin   admin   /reports/e-mail/
-       admin   /reports/month/send/
admin   admin   /bills/{add,tolerances}/ /bills/{rentals,rules,internal-rates}/{add,ID}/
-       admin   /bills/{rentals,rules,internal-rates}/ID/delete/ /reports/chargeback/close/
-       admin   /bills/ID/{withdraw,match,decide,lines/KEY/quote}/
admin   admin   /settings/{installation/,system/,changes/,changes.csv,tokens/,users/,channels/}
admin   admin   /settings/{teams,users,channels}/{add,ID}/
-       admin   /settings/{teams,channels}/ID/delete/ /settings/tokens/ID/revoke/ /settings/channels/ID/test/
"""

API = """
user    member  jobs/
user    leads   top-ups/ member-limits/
member  member  uploads/
member  -       {do-next,launches}/
user    -       {runs,plans,standings,team-usage,right-sizing,notifications,tokens,schema,me}/ jobs/summary/
user    -       plans/{current,status,ID,ID/diff}/ days/DAY/ reports/NAME/ use/summary/ users/me/
user    -       advice/{,last-week/}
-       member  jobs/{preview,read-script}/
-       owner+  runs/{confirm,dismiss}/ do-next/KEY/{done,decline}/
team    owner   jobs/ID/
team    -       jobs/ID/{explanation,holds}/ {runs,run-bills,top-ups,use,advice}/ID/
inside  -       jobs/ID/{launch,autoscaling,log}/ launches/ID/
uploads uploads uploads/ID/
-       owner   jobs/ID/{cancel,report,lift-hold}/ launches/ID/{discard,keep}-disks/
-       uploads uploads/ID/{apply,reread}/
limited lead    member-limits/ID/
-       lead    teams/ID/job-defaults/
self    -       notifications/ID/
self+   self+   tokens/ID/
-       key     {slurm-reports,runner-reports,runner-reports/log}/
user    planner {gpu-types,sites,pools,racks}/{,ID/}
user    admin   {teams,windows}/{,ID/} installation/
-       planner jobs/ID/{approve,pin,proposal}/ plans/{replan,ID/publish,ID/discard}/ racks/ID/{fail,repair}/
-       planner launches/{stop,resume}/ alarms/ID/acknowledge/ speed-corrections/ID/apply/
-       planner pools/ID/resume/
planner -       plans/ID/{plan,scenario}/ do-next/proposals/ {alarms,fairness-costs,invoices}/{,ID/}
planner -       {sharing-advice,speed-corrections}/ shared-nodes/ID/configuration/
planner -       invoices/ID/{machines,reconciliation}/ disputes/{,ID/,ID/credit-lines/}
-       admin   disputes/ID/state/ bill-rules/preview/ closed-months/send/
planner planner {what-ifs,replays,outages,reservations,shared-nodes,idle-costs}/{,ID/} {rules,fleet-defaults}/
planner planner waiting-prices/ capacity-plans/{,ID/}
planner admin   {clusters,accounts,backends,team-mappings,storage-roots,metric-sources}/{,ID/} launch-rules/
planner admin   {providers,quotes,commitments,gpu-aliases,rentals,bill-rules,internal-rates}/{,ID/}
planner admin   exchange-rates/{,ID/} closed-months/
-       admin   clusters/ID/{token,test}/ backends/ID/{prices,test}/ invoices/ID/{decide,withdraw}/
-       admin   top-ups/ID/{approve,decline}/ channels/ID/test/
admin   admin   {users,channels}/{,ID/} tolerances/ month-mail/
admin   -       changes/{,ID/}
"""

# Writes that leave no entry in the audit log: previews, marks, and fetching what is fetched anyway.
NOT_AUDITED = """
/notifications/read/ /files/ID/{,discard/} /api/v1/uploads/ID/{,reread/} /bills/ID/match/
/api/v1/bill-rules/preview/
/fleet/clusters/ID/sync/ /launches/back-ends/ID/prices/ /api/v1/backends/ID/prices/
/fleet/clusters/ID/test/ /api/v1/clusters/ID/test/ /settings/channels/ID/test/ /api/v1/channels/ID/test/
"""

# `member` owns the jobs, `colleague` is another member of their team, and `outsider` leads another team.
LEADS = {"lead", "planner", "admin"}
ADMITS = {
    "anyone": {"anonymous", "outsider", "viewer", "colleague", "member", *LEADS},
    "user": {"outsider", "viewer", "colleague", "member", *LEADS},
    "member": {"outsider", "colleague", "member", *LEADS},
    "leads": {"outsider", *LEADS},
    "team": {"viewer", "colleague", "member", *LEADS},
    "inside": {"colleague", "member", *LEADS},
    "owner": {"member", *LEADS},
    "owner+": {"outsider", "member", *LEADS},
    "lead": LEADS,
    "limited": {"viewer", "member", *LEADS},
    "uploads": LEADS,
    "self": {"lead"},
    "self+": {"lead", "admin"},
    "planner": {"planner", "admin"},
    "admin": {"admin"},
    "key": set(),
    "-": set(),
}


def expanded(words):
    for word in words:
        if found := re.search(r"\{(.*?)\}", word):
            yield from expanded(word.replace(found[0], each, 1) for each in found[1].split(","))
        else:
            yield word


def stated_rules():
    """(route, who reads, who writes)"""
    for prefix, table in (("", PAGES), ("/api/v1/", API)):
        for read, write, *words in map(str.split, table.strip().splitlines()):
            yield from ((prefix + route, read, write) for route in expanded(words))
