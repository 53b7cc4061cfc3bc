from typing import Any

from django import forms
from django.contrib.auth.password_validation import validate_password

from core.models import Channel, Installation, Team, User
from core.validators import time_zones
from core.web.forms import RecordForm


class TeamForm(RecordForm[Team]):
    class Meta(RecordForm.Meta):
        model = Team
        fields = [
            "name",
            "slug",
            "home_site",
            "may_rent",
            "monthly_rent_budget",
            "guaranteed_percent",
            "priority_hours",
        ]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fields["guaranteed_percent"].required = False

    def clean_guaranteed_percent(self) -> float:
        return self.cleaned_data["guaranteed_percent"] or 0.0


class UserForm(RecordForm[User]):
    new_password = forms.CharField(
        strip=False, widget=forms.PasswordInput(attrs={"autocomplete": "new-password"}), label="Password"
    )

    class Meta(RecordForm.Meta):
        model = User
        fields = ["username", "email", "role", "teams", "is_active"]
        help_texts = {
            "username": "",
            "email": "Notifications go here, once a mail server is set up.",
            "is_active": "Otherwise the user cannot sign in, and their tokens stop working.",
        }

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.instance.pk:
            self.fields["new_password"].required = False
            self.fields["new_password"].help_text = "Leave it empty to keep the present one."

    def clean_new_password(self) -> str:
        password: str = self.cleaned_data["new_password"]
        if password:
            validate_password(password)
            self.instance.set_password(password)
        return password


class ChannelForm(RecordForm[Channel]):
    class Meta(RecordForm.Meta):
        model = Channel
        fields = ["name", "address", "team"]


class InstallationForm(RecordForm[Installation]):
    class Meta(RecordForm.Meta):
        model = Installation
        fields = ["time_zone", "currency"]
        widgets = {"time_zone": forms.Select(choices=[(name, name) for name in time_zones()])}


class TokenForm(forms.Form):
    name = forms.CharField(max_length=100, label="What is the new token for?")
