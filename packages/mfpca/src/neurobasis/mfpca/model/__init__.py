"""The mathematics: functions on arrays, which know nothing of tables or plots."""
