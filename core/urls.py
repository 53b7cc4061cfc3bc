from django.contrib.auth.views import LogoutView
from django.urls import path

from core import forms, tables, upload_views, views
from core.auth import oidc, passwords
from core.models import Channel, Installation, Role, Team, User
from core.services.users import user_save
from core.web.pages import RecordPages, singleton_page

teams = RecordPages(
    "team",
    lambda: Team.objects.select_related("home_site"),
    tables.TeamTable,
    forms.TeamForm,
    search=["name", "slug", "home_site__name"],
    about="Jobs belong to a team. Their data is at its home site, unless a job says otherwise.",
    write_role=Role.ADMIN,
)
users = RecordPages(
    "user",
    lambda: User.objects.prefetch_related("teams"),
    tables.UserTable,
    forms.UserForm,
    search=["username", "email", "role", "unix_user"],
    about="Viewers only read. Members manage their own jobs, team leads their teams', "
    "planners all jobs and the fleet, and admins everything.",
    read_role=Role.ADMIN,
    write_role=Role.ADMIN,
    save=user_save,
    delete=None,
)
channels = RecordPages(
    "channel",
    lambda: Channel.objects.select_related("team"),
    tables.ChannelTable,
    forms.ChannelForm,
    search=["name"],
    about="A channel copies notifications to a webhook, a chat room or a mailing list.",
    read_role=Role.ADMIN,
    write_role=Role.ADMIN,
)
installation = singleton_page(
    Installation,
    forms.InstallationForm,
    role=Role.ADMIN,
    about="Choose both before you enter prices and jobs.",
)

urlpatterns = [
    path("sign-in/", views.SignIn.as_view(), name="sign-in"),
    path("sign-in/oidc/", oidc.start, name="oidc-start"),
    path("sign-in/oidc/callback/", oidc.callback, name="oidc-callback"),
    path("sign-in/reset/", passwords.request_reset, name="password-reset"),
    path(
        "sign-in/reset/<slug:uidb64>/<slug:token>/",
        passwords.ResetView.as_view(),
        name="password-reset-confirm",
    ),
    path("sign-out/", LogoutView.as_view(), name="sign-out"),
    path("account/", views.account, name="account"),
    path("account/password/", views.change_password, name="change-password"),
    path("account/tokens/<id:pk>/revoke/", views.revoke_token, name="revoke-token"),
    path("notifications/", views.notifications, name="notifications"),
    path("notifications/read/", views.mark_read, name="mark-read"),
    path("files/", upload_views.files, name="files"),
    path("files/<id:pk>/", upload_views.upload_page, name="upload"),
    path("files/<id:pk>/apply/", upload_views.upload_apply, name="upload-apply"),
    path("files/<id:pk>/discard/", upload_views.upload_discard, name="upload-discard"),
    path("files/<slug:kind>/<slug:what>.<slug:extension>", upload_views.download, name="download"),
    path("settings/installation/", installation, name="installation"),
    path("settings/changes/", views.change_log, name="change-log"),
    path("settings/changes.csv", views.change_log_csv, name="change-log-csv"),
    path("settings/tokens/", views.all_tokens, name="token-list"),
    path("settings/tokens/<id:pk>/revoke/", views.revoke_any_token, name="token-revoke"),
    path("settings/channels/<id:pk>/test/", views.send_test, name="channel-test"),
    *teams.urls("settings/teams"),
    *users.urls("settings/users"),
    *channels.urls("settings/channels"),
]
